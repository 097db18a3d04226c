// Streams over a snapshot's bytes. They implement llama.cpp's interfaces, so that its recurrent memory can use them.
#pragma once

#include "cpp/common/error.h"

#include <ggml-backend.h>
#include <llama-io.h>
#include <llama-memory-recurrent.h>

#include <cstring>
#include <string>
#include <string_view>

namespace ggml_paged {

// A writer without a buffer only counts bytes, and reads no tensor.
class SnapshotWriter final : public llama_io_write_i {
public:
    explicit SnapshotWriter(char * buffer) : buffer_(buffer) {}

    // Returns where the next `size` bytes go, or null if the writer only counts.
    char * advance(size_t size) {
        written_ += size;
        return buffer_ != nullptr ? buffer_ + written_ - size : nullptr;
    }

    void write(const void * from, size_t size) override {
        if (char * to = advance(size); to != nullptr && size > 0) {
            std::memcpy(to, from, size);
        }
    }

    void write_tensor(ggml_tensor * tensor, size_t offset, size_t size) override {
        if (char * to = advance(size)) {
            ggml_backend_tensor_get(tensor, to, offset, size);
        }
    }

    // A field is its length in 8 bytes, and then its bytes.
    char * advance_field(uint64_t size) {
        write(&size, sizeof(size));
        return advance(size);
    }

    void write_field(std::string_view bytes) {
        if (char * to = advance_field(bytes.size())) {
            bytes.copy(to, bytes.size());
        }
    }

    size_t n_bytes() override { return written_; }

private:
    char * buffer_;
    size_t written_ = 0;
};

// Calls `write` twice: to count its bytes, and to collect them.
template <typename Write>
std::string written_by(const Write & write) {
    SnapshotWriter counter(nullptr);
    write(counter);
    std::string bytes(counter.n_bytes(), '\0');
    SnapshotWriter out(bytes.data());
    write(out);
    return bytes;
}

// Every function throws if the snapshot has too few bytes left.
class SnapshotReader final : public llama_io_read_i {
public:
    explicit SnapshotReader(std::string_view bytes) : bytes_(bytes) {}

    const char * advance(size_t size) {
        if (size > bytes_.size() - read_) {
            fail(GGML_PAGED_INTERNAL, "the snapshot is cut short");
        }
        read_ += size;
        return bytes_.data() + read_ - size;
    }

    void read(void * to, size_t size) override { std::memcpy(to, advance(size), size); }

    void read_tensor(ggml_tensor * tensor, size_t offset, size_t size) override {
        ggml_backend_tensor_set(tensor, advance(size), offset, size);
    }

    std::string_view read_field() {
        uint64_t size = 0;
        read(&size, sizeof(size));
        return {advance(size), size};
    }

    size_t n_bytes() override { return read_; }
    bool is_at_end() const { return read_ == bytes_.size(); }

private:
    std::string_view bytes_;
    size_t read_ = 0;
};

// Gives `to` a cell of its own with the state of `from`, which may be the same sequence. llama.cpp's seq_cp would share
// the cell. Throws on failure.
inline void copy_state(llama_memory_recurrent & memory, int32_t from, int32_t to) {
    const std::string bytes = written_by([&](SnapshotWriter & out) { memory.state_write(out, from); });
    SnapshotReader in(bytes);
    memory.state_read(in, to);
}

} // namespace ggml_paged
