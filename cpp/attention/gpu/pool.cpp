#include "cpp/attention/gpu/pool.h"

#include "cpp/common/arguments.h"
#include "cpp/common/arithmetic.h"

#include <algorithm>

namespace ggml_paged::gpu {
namespace {

constexpr int32_t max_tensors = 1 << 16;
constexpr int64_t max_cells = 1 << 28;
constexpr int64_t max_block_bytes = int64_t{1} << 32; // in one tensor
constexpr int64_t max_host_bytes = int64_t{1} << 48;

std::vector<PoolTensor> checked_tensors(const ggml_paged_cuda_pool_params & params) {
    require_range(params.tensor_count, 1, max_tensors, "tensor_count");
    require_array(params.tensors, params.tensor_count, "tensors");
    require_range(params.block_size, 1, max_cells, "block_size");
    require_range(params.blocks, 1, max_cells / params.block_size, "blocks");

    std::vector<PoolTensor> tensors;
    size_t block_bytes = 0;
    for (int32_t i = 0; i < params.tensor_count; ++i) {
        const ggml_paged_cuda_tensor & tensor = params.tensors[i];
        require_array(tensor.data, 1, "a tensor's data");
        require_range(static_cast<int64_t>(tensor.slot_bytes), 1, max_block_bytes / params.block_size, "slot_bytes");
        tensors.push_back({static_cast<char *>(tensor.data), nullptr, tensor.slot_bytes});
        block_bytes += round_up<size_t>(tensor.slot_bytes * params.block_size, 16);
    }
    require_range(params.host_blocks, 0, max_host_bytes / static_cast<int64_t>(block_bytes), "host_blocks");
    return tensors;
}

} // namespace

Pool::Pool(const ggml_paged_cuda_pool_params & params)
    : blocks_(params.blocks), host_blocks_(params.host_blocks),
      mover_(params.device, checked_tensors(params), params.block_size) {
    mover_.pin_host_blocks(params.host_blocks);
}

void Pool::move(Moves::Kind kind, const std::vector<Moves::Move> & moves, void * stream) {
    check(kind, moves);
    mover_.launch(kind, moves, stream);
}

void Pool::check(Moves::Kind kind, const std::vector<Moves::Move> & moves) const {
    const auto check_block = [&](int32_t block, bool on_host) {
        if (const int64_t count = on_host ? host_blocks_ : blocks_; block < 0 || block >= count) {
            fail(GGML_PAGED_INVALID_ARGUMENT, "block ", block, " is outside the pool's ", count,
                 on_host ? " host_blocks" : " blocks");
        }
    };
    std::vector<int32_t> written;
    for (const Moves::Move & move : moves) {
        check_block(move.from_block, kind == Moves::Kind::from_host);
        check_block(move.to_block, kind == Moves::Kind::to_host);
        require_range(move.tokens, 0, block_size(), "a copy's number of tokens");
        written.push_back(move.to_block);
    }
    std::sort(written.begin(), written.end());
    if (const auto twice = std::adjacent_find(written.begin(), written.end()); twice != written.end()) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "block ", *twice, " is written twice in one call");
    }
    for (const Moves::Move & move : moves) {
        if (kind == Moves::Kind::copy && std::binary_search(written.begin(), written.end(), move.from_block)) {
            fail(GGML_PAGED_INVALID_ARGUMENT, "block ", move.from_block, " is both read and written: make two calls");
        }
    }
}

} // namespace ggml_paged::gpu
