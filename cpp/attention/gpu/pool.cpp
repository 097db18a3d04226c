// Implements the C API's ggml_paged_cuda_pool: copy-on-write and swap for a KV cache in GPU memory.
#include "cpp/attention/gpu/mover.h"
#include "cpp/common/arguments.h"
#include "cpp/common/arithmetic.h"
#include "ggml_paged/cuda.h"

#include <algorithm>

using namespace ggml_paged;
using gpu::Moves;

// A pool owns the pinned host memory, but not the KV tensors.
struct ggml_paged_cuda_pool {
    int32_t blocks;
    int64_t host_blocks;
    gpu::Mover mover;
};

namespace {

constexpr int32_t max_tensors = 1 << 16;
constexpr int64_t max_cells = 1 << 28;
constexpr int64_t max_block_bytes = int64_t{1} << 32; // in one tensor
constexpr int64_t max_host_bytes = int64_t{1} << 48;

std::vector<gpu::PoolTensor> checked_tensors(const ggml_paged_cuda_pool_params & params) {
    require_range(params.tensor_count, 1, max_tensors, "tensor_count");
    require_array(params.tensors, params.tensor_count, "tensors");
    require_range(params.block_size, 1, max_cells, "block_size");
    require_range(params.blocks, 1, max_cells / params.block_size, "blocks");

    std::vector<gpu::PoolTensor> tensors;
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

// Checks every move before it launches any, so a refused call changes nothing.
void move_blocks(ggml_paged_cuda_pool & pool, Moves::Kind kind, const std::vector<Moves::Move> & moves, void * stream) {
    const auto check_block = [&](int32_t block, bool on_host) {
        if (const int64_t count = on_host ? pool.host_blocks : pool.blocks; block < 0 || block >= count) {
            fail(GGML_PAGED_INVALID_ARGUMENT, "block ", block, " is outside the pool's ", count,
                 on_host ? " host_blocks" : " blocks");
        }
    };
    std::vector<int32_t> written;
    for (const Moves::Move & move : moves) {
        check_block(move.from_block, kind == Moves::Kind::from_host);
        check_block(move.to_block, kind == Moves::Kind::to_host);
        require_range(move.tokens, 0, pool.mover.block_size(), "a copy's number of tokens");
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
    pool.mover.launch(kind, moves, stream);
}

ggml_paged_status swap(ggml_paged_cuda_pool * pool, Moves::Kind kind, int32_t count, const int32_t * from,
                       const int32_t * to, void * stream) {
    return guard([&] {
        const int32_t tokens = required(pool, "pool").mover.block_size();
        require_array(from, count, "a list of blocks");
        require_array(to, count, "a list of blocks");
        std::vector<Moves::Move> moves(count);
        for (int32_t i = 0; i < count; ++i) {
            moves[i] = {from[i], to[i], tokens};
        }
        move_blocks(*pool, kind, moves, stream);
    });
}

} // namespace

void ggml_paged_cuda_pool_defaults(ggml_paged_cuda_pool_params * params, size_t size) {
    ggml_paged_cache_params cache;
    ggml_paged_cache_defaults(&cache, sizeof(cache));
    ggml_paged_cuda_pool_params defaults{};
    defaults.block_size = cache.block_size;
    write_defaults(defaults, params, size);
}

ggml_paged_status ggml_paged_cuda_pool_create(const ggml_paged_cuda_pool_params * params,
                                              ggml_paged_cuda_pool ** pool) {
    return guard([&] {
        auto & out = required(pool, "pool");
        const ggml_paged_cuda_pool_params given = read_params(params, ggml_paged_cuda_pool_defaults);
        gpu::Mover mover(given.device, checked_tensors(given), given.block_size);
        mover.pin_host_blocks(given.host_blocks);
        out = new ggml_paged_cuda_pool{given.blocks, given.host_blocks, std::move(mover)};
    });
}

void ggml_paged_cuda_pool_free(ggml_paged_cuda_pool * pool) {
    delete pool;
}

ggml_paged_status ggml_paged_cuda_pool_copy(ggml_paged_cuda_pool * pool, int32_t count, const ggml_paged_copy * copies,
                                            void * stream) {
    return guard([&] {
        require_array(copies, count, "copies");
        std::vector<Moves::Move> moves;
        for (int32_t i = 0; i < count; ++i) {
            if (copies[i].tokens != 0) {
                moves.push_back({copies[i].from_block, copies[i].to_block, copies[i].tokens});
            }
        }
        move_blocks(required(pool, "pool"), Moves::Kind::copy, moves, stream);
    });
}

ggml_paged_status ggml_paged_cuda_pool_swap_out(ggml_paged_cuda_pool * pool, int32_t count, const int32_t * blocks,
                                                const int32_t * host_blocks, void * stream) {
    return swap(pool, Moves::Kind::to_host, count, blocks, host_blocks, stream);
}

ggml_paged_status ggml_paged_cuda_pool_swap_in(ggml_paged_cuda_pool * pool, int32_t count, const int32_t * blocks,
                                               const int32_t * host_blocks, void * stream) {
    return swap(pool, Moves::Kind::from_host, count, host_blocks, blocks, stream);
}
