// Stock, and our versions up to 0.2.0, split MiniMax-M3's cache by sequence. A state that such a cache saved has a part
// for each stream. llama.cpp would refuse it, because the pool is one stream.
#if __has_include(<llama-kv-cache-msa.h>)

#include "cpp/common/error.h"
#include "cpp/llama/memory/cell_tables.h"

#include <ggml-paged-streams.h>
#include <llama-context.h>
#include <llama-io.h>

#include <array>
#include <cstring>

namespace ggml_paged {
namespace {

// Reads as the state of a cache with one stream: the number of streams, the number of cells, and the rest of `in`.
class OneStream final : public llama_io_read_i {
public:
    OneStream(llama_io_read_i & in, uint32_t cells) : in_(in), header_{1, cells} {}

    void read(void * to, size_t size) override {
        if (next_ < header_.size() && size == sizeof(uint32_t)) {
            std::memcpy(to, &header_[next_++], size);
        } else {
            in_.read(to, size);
        }
    }

    void read_tensor(ggml_tensor * tensor, size_t offset, size_t size) override {
        in_.read_tensor(tensor, offset, size);
    }

    size_t n_bytes() override { return in_.n_bytes(); }

private:
    llama_io_read_i & in_;
    std::array<uint32_t, 2> header_;
    size_t next_ = 0;
};

uint32_t read_number(llama_io_read_i & in) {
    uint32_t number = 0;
    in.read(&number, sizeof(number));
    return number;
}

// In one sequence's state, all parts but one are empty. In a whole context's, each part is the sequence of its number.
void restore_cache(llama_kv_cache & cache, llama_io_read_i & in, int32_t sequence, uint32_t flags) {
    const uint32_t streams = read_number(in);
    if (streams == 0) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "the saved state has no stream");
    }
    const bool has_many_sequences = sequence < 0 && streams > 1;
    if (has_many_sequences) {
        if (const uint32_t most = cache.get_cells(0).paged->context().n_seq_max(); streams > most) {
            fail(GGML_PAGED_INVALID_ARGUMENT, "the saved state has ", streams, " sequences, but the context only ",
                 most);
        }
        cache.clear(true);
    }
    for (uint32_t stream = 0; stream < streams; ++stream) {
        OneStream part(in, read_number(in));
        cache.state_read(part, has_many_sequences ? static_cast<int32_t>(stream) : sequence, flags);
    }
}

} // namespace

bool hooks::restore_stream(llama_kv_cache_msa & memory, llama_io_read_i & in, int32_t sequence, uint32_t flags) {
    if (!memory.get_base()->get_cells(0).paged || (flags & LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY) != 0) {
        return false;
    }
    try {
        restore_cache(*memory.get_base(), in, sequence, flags);
        restore_cache(*memory.get_idx(), in, sequence, flags);
    } catch (...) {
        memory.seq_rm(sequence, -1, -1); // The two caches must not disagree.
        throw;
    }
    return true;
}

} // namespace ggml_paged

#endif
