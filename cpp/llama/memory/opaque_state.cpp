#include "cpp/llama/memory/opaque_state.h"

#include "cpp/llama/memory/snapshot_io.h"

#include <llama-context.h>
#include <llama-model.h>

#include <algorithm>

namespace ggml_paged {
namespace {

bool has_recurrent_layers(const llama_model & model) {
    return llama_model_is_recurrent(&model) || llama_model_is_hybrid(&model);
}

// A cache that is split by sequence carries out seq_cp only before its next batch. Until then the copy lacks its KV,
// and its source must not change.
llama_memory_t settled_memory(llama_context & context) {
    context.memory_update(false);
    return context.get_memory();
}

} // namespace

bool can_resume(const llama_model & model, llama_pos first, llama_pos next) {
    if (has_recurrent_layers(model) || llama_model_n_swa(&model) == 0) {
        return first < next; // With a recurrent state, `first` is the last token that it has seen.
    }
    return first <= 0 || llama_hparams::is_masked_swa(model.hparams.n_swa, model.hparams.swa_type, first - 1, next);
}

int64_t OpaqueState::max_size() const {
    int64_t values = 0;
    for (const llama_context * context : contexts_) {
        const llama_hparams & hparams = context->get_model().hparams;
        const int64_t window = std::min(hparams.n_swa, llama_n_ctx_seq(context));
        for (int32_t layer = 0; layer < llama_model_n_layer(&context->get_model()); ++layer) {
            values += hparams.n_embd_r() + hparams.n_embd_s() +
                      window * (hparams.n_embd_k_gqa(layer) + hparams.n_embd_v_gqa(layer));
        }
    }
    return values * static_cast<int64_t>(sizeof(float));
}

// A draft model whose window lacks keys only drafts worse, so its window does not count here or in can_resume.
bool OpaqueState::is_required() const {
    return contexts_[0]->get_model().hparams.swa_type != LLAMA_SWA_TYPE_NONE ||
           std::any_of(contexts_.begin(), contexts_.end(),
                       [](const llama_context * context) { return has_recurrent_layers(context->get_model()); });
}

// This is part of a stored snapshot's key, so its wording must not change. llama.cpp's reader checks the KV types.
std::string OpaqueState::id() const {
    std::string id = (part_ == Part::whole ? "sequence " : "state ") + std::to_string(LLAMA_STATE_SEQ_VERSION);
    for (size_t i = 1; i < contexts_.size(); ++i) {
        id += ", " + draft_model_id(*contexts_[i], "");
    }
    return id;
}

void OpaqueState::save(int32_t sequence, SnapshotWriter & out) const {
    for (llama_context * context : contexts_) {
        settled_memory(*context);
        const size_t size = llama_state_seq_get_size_ext(context, sequence, flags());
        auto * to = reinterpret_cast<uint8_t *>(out.advance_field(size));
        if (to != nullptr && llama_state_seq_get_data_ext(context, to, size, sequence, flags()) != size) {
            fail(GGML_PAGED_INTERNAL, "llama.cpp could not save sequence ", sequence);
        }
    }
    out.write_field(drafter_.read(sequence));
}

size_t OpaqueState::size(int32_t sequence) const {
    SnapshotWriter counter(nullptr);
    save(sequence, counter);
    return counter.n_bytes();
}

bool OpaqueState::read(int32_t sequence, char * to) const {
    SnapshotWriter out(to);
    return try_or_skip([&] { save(sequence, out); });
}

bool OpaqueState::write(int32_t sequence, int32_t /*length*/, const std::string & snapshot) {
    SnapshotReader in(snapshot);
    return try_or_skip([&] {
        for (llama_context * context : contexts_) {
            settled_memory(*context);
            const std::string_view bytes = in.read_field();
            if (llama_state_seq_set_data_ext(context, reinterpret_cast<const uint8_t *>(bytes.data()), bytes.size(),
                                             sequence, flags()) != bytes.size()) {
                fail(GGML_PAGED_INTERNAL, "llama.cpp could not restore sequence ", sequence);
            }
        }
        drafter_.write(sequence, std::string(in.read_field()));
    });
}

bool OpaqueState::can_resume(int32_t sequence, const Prefix & prefix, int32_t length) const {
    return std::all_of(contexts_.begin(), contexts_.end(), [&](const llama_context * context) {
        const llama_pos first = llama_memory_seq_pos_min(context->get_memory(), sequence);
        const bool resumes = ggml_paged::can_resume(context->get_model(), first, prefix.position_after(length));
        return context == contexts_[0] ? first >= 0 && resumes : resumes || !has_recurrent_layers(context->get_model());
    });
}

// Under M-RoPE, a sequence that ends with an image ends before the next token's position.
bool OpaqueState::truncate(int32_t sequence, const Prefix & prefix, int32_t length) {
    const llama_pos next = prefix.position_after(length);
    const auto try_cut = [&](llama_context * context) {
        return llama_memory_seq_rm(settled_memory(*context), sequence, next, -1);
    };
    if (!std::all_of(contexts_.begin(), contexts_.end(), try_cut)) {
        return false;
    }
    const llama_pos last = llama_memory_seq_pos_max(contexts_[0]->get_memory(), sequence);
    const bool ends_with_image = std::binary_search(prefix.input_ends.begin(), prefix.input_ends.end(), length);
    return last + 1 == next || (ends_with_image && last >= 0 && last < next);
}

void OpaqueState::release(int32_t sequence) {
    for (llama_context * context : contexts_) {
        llama_memory_seq_rm(settled_memory(*context), sequence, -1, -1);
    }
}

void keep_whole_sequences(PrefixCache & index, const std::vector<llama_context *> & contexts, int64_t sequence_bytes,
                          int64_t state_bytes, const DrafterState & drafter) {
    index.set_snapshots(std::make_unique<OpaqueState>(contexts, OpaqueState::Part::state, drafter), state_bytes);
    index.set_sequence_snapshots(std::make_unique<OpaqueState>(contexts, OpaqueState::Part::whole, drafter),
                                 sequence_bytes, static_cast<int32_t>(llama_n_ctx_seq(contexts[0])));
}

} // namespace ggml_paged
