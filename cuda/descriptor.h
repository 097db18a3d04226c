// Encodes wgmma's descriptor of an operand. A test compares it with CuTe's, on the host.
#pragma once

#include <cstdint>

namespace ggml_paged::gpu {

// The descriptor has the 128-byte swizzle, a stride of 1,024 bytes from 8 rows to the next 8, and the address in shared
// memory. `offset` is a separate argument so that the compiler adds it to a finished descriptor.
constexpr uint64_t panel_descriptor(unsigned address, int offset) {
    constexpr uint64_t layout = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32;
    return layout | ((address & 0x3ffff) / 16 + offset / 16);
}

} // namespace ggml_paged::gpu
