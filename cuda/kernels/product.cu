/* product.cu - up to eight rows times a matrix, at the speed that the matrix can be read.
 *
 * A block owns tiles of 16 rows of the matrix, each the A operand of a tensor-core
 * product whose 8 columns are the tokens. Its warps split k. A dot product
 * allows any order of k, so each lane loads 16 contiguous bytes of the row-major
 * matrix, the same copy that cuBLAS prefills from. The norm, bias, gate and
 * residual ride along, and the first loads go out before the wait.
 */
#include "formats.cuh"
#include "product.h"

namespace
{

constexpr uint32_t THREADS_PER_SM = 1024;
constexpr uint32_t WARM_BYTES = 64 << 10; /* the most that a block fetches ahead */

/* A block's warps, its tiles of 16 rows, and the loads that it keeps in flight for each row. More in flight
 * than these is slower: they only queue in front of the loads that the previous kernel is waiting for. */
template <int WARPS_, int TILES_, int DEPTH_>
struct Shape {
    static constexpr int WARPS = WARPS_, TILES = TILES_, DEPTH = DEPTH_, THREADS = 32 * WARPS,
                         ROWS = PRODUCT_TILE_ROWS * TILES;
};

template <class F>
constexpr bool is_int4 = F::COLUMNS == Int4<bf16>::COLUMNS;

/* A load of int4 meets four of x, so one is enough. */
template <class F>
using Usual = Shape<16, 1, is_int4<F> ? 1 : 2>;

/* For many tiles with little in each, where a block's fixed costs and its loads of x would tell. */
using Light = Shape<8, 1, 2>;
template <int WARPS>
using LightInt4 = Shape<WARPS, 2, 1>;

/* Which of the matrix's rows are a block's. To gate, each eight gates are followed by their eight ups. */
struct Rows {
    uint32_t width;     /* of the output */
    uint32_t n_outputs; /* of a block; fewer than it has room for, if that spreads the work better */
    uint32_t ups;       /* from a gate's row to its up's, or 0 */

    __device__ __forceinline__ uint32_t output(uint32_t i) const
    {
        return blockIdx.x * n_outputs + (ups ? i / 16 * 8 + i % 8 : i);
    }

    __device__ __forceinline__ uint32_t end() const
    {
        return min((blockIdx.x + 1) * n_outputs, width);
    }

    /* A place that has no output of its own repeats the last. */
    __device__ __forceinline__ uint32_t at(uint32_t i) const
    {
        return min(output(i), end() - 1) + (i & 8 ? ups : 0);
    }
};

/* A lane's share of the block's rows. */
template <class T, class F, class S>
struct Stream : Loads<F, 2 * S::TILES, S::DEPTH> {
    static constexpr int TILES = S::TILES, STEP = S::WARPS * 4 * F::COLUMNS; /* columns covered at once */

    __device__ __forceinline__ Stream(const Rows &of_block)
    {
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++)
            this->rows[i] = of_block.at(8 * i + threadIdx.x % 32 / 4);
    }

    __device__ __forceinline__ void multiply(int d, const uint4 (&x)[F::COLUMNS / 8],
                                             float (&c)[TILES][4]) const
    {
#pragma unroll
        for (int t = 0; t < TILES; t++) {
            float unscaled[4] = {}, *sum = F::SCALES_SUM ? unscaled : c[t];
#pragma unroll
            for (int j = 0; j < F::COLUMNS / 8; j++) {
                multiply_runs<T>(sum, this->run(d, 2 * t, j), this->run(d, 2 * t + 1, j), x[j]);
            }
#pragma unroll
            for (int j = 0; j < (F::SCALES_SUM ? 4 : 0); j++)
                c[t][j] = fmaf(unscaled[j], this->scale(d, 2 * t + j / 2), c[t][j]);
        }
    }
};

/* What a warp knows of the norm. */
struct Share {
    float squares, scale;
};

/* Each warp stages the columns of a single row that it will use itself, so no barrier comes before the
 * product. That makes 1 / rms a factor of the result. The staged values are x * gain / scale, where a scale
 * of the warp's own keeps them in f16's range. */
template <class T, class F, class S>
__device__ __forceinline__ Share stage_normed(const product_args &a, T *staged)
{
    constexpr uint32_t LANES = 4 * F::COLUMNS / 8, STEP = Stream<T, F, S>::STEP, STRIDE = 32 / LANES * STEP;
    uint32_t k = a.matrix.k, lane = threadIdx.x % 32,
             first = lane / LANES * STEP + (threadIdx.x / 32 * LANES + lane % LANES) * 8;
    const float *x = (const float *)a.x + (size_t)(a.rows ? a.rows[0] : 0) * k;
    Run<float, 8> first_gains = load_run<8>(a.gain + min(first, k - 8));
    hand_over();

    Run<float, 8> first_values = first < k ? load_run<8>(x + first) : Run<float, 8>{};
    float squares = 0;
#pragma unroll 1
    for (uint32_t i = first + STRIDE; i < k; i += STRIDE)
        for (float value : load_run<8>(x + i).at)
            squares += value * value;
    for (float value : first_values.at)
        squares += value * value;
    squares = reduce_lanes<32>(squares, Sum());

    float scale = std::is_same_v<T, f16> ? sqrtf(squares) / 16 + 1e-30f : 1, inverse = 1 / scale;
    auto keep = [&](uint32_t i, Run<float, 8> values, const Run<float, 8> &gains) {
#pragma unroll
        for (int j = 0; j < 8; j++)
            values.at[j] *= inverse * gains.at[j];
        *(uint4 *)(staged + i) = pack<T>(values);
    };
    if (first < k)
        keep(first, first_values, first_gains);
#pragma unroll 1
    for (uint32_t i = first + STRIDE; i < k; i += STRIDE)
        keep(i, load_run<8>(x + i), load_run<8>(a.gain + i));
    __syncwarp();
    return {squares, scale};
}

/* c += the warp's columns of the block's rows times `input`. Loads return in order, so none of x from global
 * memory may queue behind new ones of weights. */
template <class T, class F, class S, bool IS_STAGED>
__device__ __forceinline__ void sweep(const matrix &m, Stream<T, F, S> &stream, const T *input,
                                      uint32_t first, float (&c)[S::TILES][4])
{
    constexpr int STEP = Stream<T, F, S>::STEP, RUNS = F::COLUMNS / 8, DEPTH = S::DEPTH;
#pragma unroll 1
    for (uint32_t column = first; column - threadIdx.x % 4 * F::COLUMNS < m.k; column += DEPTH * STEP) {
        uint4 x[DEPTH][RUNS];
        auto load_input = [&](int d) {
#pragma unroll
            for (int j = 0; j < RUNS; j++)
                x[d][j] = column + d * STEP < m.k ? ((const uint4 *)(input + column + d * STEP))[j] : uint4{};
        };
#pragma unroll
        for (int d = 0; d < (IS_STAGED ? 0 : DEPTH); d++)
            load_input(d);
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            if (IS_STAGED)
                load_input(d);
            stream.multiply(d, x[d], c);
            stream.fetch(m, d, column + (DEPTH + d) * STEP, m.k);
        }
    }
}

template <class T>
__device__ __forceinline__ void store_output(const product_args &a, const Rows &rows, uint32_t token,
                                             uint32_t i, float y)
{
    uint32_t row = rows.at(i);
    y = (y + (a.bias ? a.bias[row] : 0)) * a.scale;
    float up = __shfl_down_sync(ALL_LANES, y, 8);
    if (token >= a.n_rows || rows.output(i) >= rows.end() || row >= rows.width)
        return;
    size_t at = (size_t)token * a.out_stride + row;
    if (a.output == PRODUCT_ADD) /* the only writer; an atomic just spares it the wait for a load */
        atomicAdd((float *)a.out + at, y);
    else if (a.output == PRODUCT_FLOATS)
        ((float *)a.out)[at] = y;
    else
        ((T *)a.out)[at] = (T)(rows.ups ? silu(y) * up : y);
}

template <class T, class F, class S, bool NORMS>
__global__ void __launch_bounds__(S::THREADS, THREADS_PER_SM / S::THREADS) product(product_args a, Rows rows)
{
    __shared__ float sums[S::WARPS][NORMS ? 2 : PRODUCT_MAX_ROWS][S::ROWS + 4];
    __shared__ Share shares[S::WARPS];
    extern __shared__ float4 staged[];
    const uint32_t k = a.matrix.k, warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4,
                   quarter = threadIdx.x % 4;
    const uint32_t first = (warp * 4 + quarter) * F::COLUMNS, row_bytes = k / F::COLUMNS * 16;
    Stream<T, F, S> stream(rows);
#pragma unroll
    for (int d = 0; d < S::DEPTH; d++)
        stream.fetch(a.matrix, d, first + d * stream.STEP, a.matrix.k);
    if (uint32_t row = rows.at(0); a.fetches_ahead)
        warm((const char *)a.matrix.data + (size_t)row * row_bytes,
             min((rows.end() - row) * row_bytes, WARM_BYTES), threadIdx.x, S::THREADS);
    if (a.bias && threadIdx.x < S::ROWS)
        warm(a.bias + rows.at(threadIdx.x), sizeof(float), 0, 1);
    if constexpr (NORMS) {
        Share share = stage_normed<T, F, S>(a, (T *)staged);
        if (threadIdx.x % 32 == 0)
            shares[warp] = share;
    } else {
        hand_over();
    }

    float c[S::TILES][4] = {};
    sweep<T, F, S, NORMS>(a.matrix, stream,
                          NORMS ? (const T *)staged : (const T *)a.x + min(group, a.n_rows - 1) * k, first,
                          c);
#pragma unroll
    for (int j = 0; j < 4 * S::TILES; j++)
        if (2 * quarter < a.n_rows)
            sums[warp][2 * quarter + j % 2][j / 2 * 8 + group] = c[j / 4][j % 4];
    __syncthreads();
    if (warp * 32 >= a.n_rows * S::ROWS)
        return;

    uint32_t token = threadIdx.x / S::ROWS, i = threadIdx.x % S::ROWS;
    float y = 0, squares = 0;
#pragma unroll
    for (int w = 0; w < S::WARPS; w++) {
        Share share = NORMS ? shares[w] : Share{0, 1};
        y = fmaf(sums[w][token][i], std::is_same_v<T, f16> ? share.scale : 1, y);
        squares += share.squares;
    }
    store_output<T>(a, rows, token, i, NORMS ? y * rsqrtf(squares / k + a.epsilon) : y);
}

template <class T, class F, class S>
void launch_shaped(const launch *on, const product_args &a)
{
    bool gates = a.output == PRODUCT_GATE;
    Rows rows = {a.matrix.n_rows >> gates, (uint32_t)S::ROWS >> gates, gates ? a.matrix.n_rows / 2 : 0};
    uint32_t n_blocks = ROUND_UP(DIV_UP(rows.width, rows.n_outputs), on->n_multiprocessors);
    /* One SM cannot read much more than its share, so a few long blocks are evened out. */
    if (n_blocks <= 2 * on->n_multiprocessors && a.matrix.k >= 4096)
        rows.n_outputs = DIV_UP(rows.width, n_blocks);
    launch_kernel(on, a.gain ? product<T, F, S, true> : product<T, F, S, false>,
                  DIV_UP(rows.width, rows.n_outputs), S::THREADS, a.gain ? a.matrix.k * sizeof(T) : 0, a,
                  rows);
}

/* Usual takes 2,048 bytes of a row at once, and unpacks them even past its end. int4 never gains by it. */
template <class F>
bool suits_usual(uint32_t k)
{
    uint32_t row_bytes = k / F::COLUMNS * 16;
    return !is_int4<F> && row_bytes > 2048 && (!F::HAS_GROUPS || row_bytes % 2048 == 0);
}

template <class T, class F>
void launch_in_format(const launch *on, const product_args &a)
{
    uint32_t n_at_once = THREADS_PER_SM / Usual<F>::THREADS * on->n_multiprocessors;
    uint32_t n_rounds = DIV_UP(a.matrix.n_rows, n_at_once * Usual<F>::ROWS);
    if (n_rounds == 1 || (suits_usual<F>(a.matrix.k) && a.n_rows <= 4))
        launch_shaped<T, F, Usual<F>>(on, a);
    else if constexpr (!is_int4<F>)
        launch_shaped<T, F, Light>(on, a);
    else if (n_rounds == 2)
        launch_shaped<T, F, LightInt4<16>>(on, a);
    else
        launch_shaped<T, F, LightInt4<8>>(on, a);
}

} // namespace

void launch_product(const launch *on, const product_args *args)
{
    with_format(on->dtype, args->matrix, [&](auto type, auto format) {
        launch_in_format<decltype(type), decltype(format)>(on, *args);
    });
}
