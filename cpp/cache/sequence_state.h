// The interface to the part of a sequence's memory that its whole blocks do not hold.
#pragma once

#include "cpp/cache/prefix/prefix.h"

#include <optional>
#include <string>

namespace ggml_paged {

// A sequence's state is its sliding window, its recurrent state, and the KV of a last block that is partly full. A
// snapshot is a copy of that state.
class SequenceState {
public:
    SequenceState() = default;
    SequenceState(const SequenceState &) = delete;
    SequenceState & operator=(const SequenceState &) = delete;
    virtual ~SequenceState() = default;

    // False if a sequence can resume from whole blocks alone. A snapshot then adds only a partly full block.
    virtual bool is_required() const { return true; }

    // Names all that a snapshot's bytes depend on, besides the store's model.
    virtual std::string id() const { return ""; }

    // `read` copies a snapshot of `size` bytes out of the sequence. It returns false if the copy fails.
    virtual size_t size(int32_t sequence) const = 0;
    virtual bool read(int32_t sequence, char * to) const = 0;

    // Brings a sequence that has just the whole blocks of its first `length` tokens up to that length. Returns false if
    // that fails, and the caller must then release the sequence.
    virtual bool write(int32_t sequence, int32_t length, const std::string & snapshot) = 0;

    // True if the sequence's state, as it is now, lets decoding go on after the first `length` tokens of `prefix`.
    virtual bool can_resume(int32_t sequence, const Prefix & prefix, int32_t length) const = 0;

    // Gives the state to a `child` that has all the blocks of the parent's first `length` tokens. It fails as `write`
    // does.
    virtual bool fork(int32_t parent, int32_t child, int32_t length) {
        const std::optional<std::string> copy = snapshot_of(parent);
        return copy && write(child, length, *copy);
    }

    // These cut back any state that is not cut back with the sequence's blocks. can_resume must allow `length`, and
    // `truncate` fails as `write` does.
    virtual bool truncate(int32_t /*sequence*/, const Prefix & /*prefix*/, int32_t /*length*/) { return true; }
    virtual void release(int32_t /*sequence*/) {}

    // Returns nothing if the copy fails.
    std::optional<std::string> snapshot_of(int32_t sequence) const {
        std::string bytes(size(sequence), '\0');
        return read(sequence, bytes.data()) ? std::optional(std::move(bytes)) : std::nullopt;
    }
};

} // namespace ggml_paged
