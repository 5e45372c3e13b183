/* rows.cu - kernels that treat each row by itself: embedding, reordering, gate and bias. */
#include "common.cuh"
#include "rows.h"

namespace
{

constexpr int THREADS = 256;

/* Starts a step, one block for each row: settles its token, copies its embedding and works out the angles
 * that every layer's RoPE will use. Whole turns are dropped in f64, so they are exact at any position. */
template <class T, int N>
__global__ void __launch_bounds__(THREADS) embed(embed_args a)
{
    row_plan row = a.rows[blockIdx.x];
    hand_over();
    uint32_t token = row.token < 0 ? a.chosen[~row.token] : row.token;
    if (threadIdx.x == 0)
        a.tokens[blockIdx.x] = token;

    uint32_t entry = token - a.first_token;
    for (uint32_t i = threadIdx.x * N; i < a.dim; i += THREADS * N) {
        Run<float, N> x = {};
        if (entry < a.n_tokens)
            x = load_run<N>((const T *)a.table + (size_t)entry * a.dim + i);
        for (float &value : x.at)
            value *= a.scale;
        store_run(a.residual + (size_t)blockIdx.x * a.dim + i, x);
    }
    for (uint32_t i = threadIdx.x; i < 2 * a.n_pairs; i += THREADS) {
        uint32_t position = i < a.n_pairs ? row.position : row.sink_position;
        double turns = position * a.frequencies[i % a.n_pairs] * (0.5 * M_1_PI);
        float sine, cosine;
        sincospif((float)(2 * (turns - rint(turns))), &sine, &cosine);
        a.angles[(size_t)blockIdx.x * 2 * a.n_pairs + i] = {cosine * a.magnitude, sine * a.magnitude};
    }
}

template <class T>
__global__ void __launch_bounds__(THREADS) reorder(const T *in, const uint32_t *order, uint32_t width, T *out)
{
    size_t row = blockIdx.y, j = blockIdx.x * THREADS + threadIdx.x, from = j < width ? order[j] : 0;
    hand_over();
    if (j < width)
        out[row * width + j] = in[row * width + from];
}

/* Moves 6 * width bytes a row. The last rows go first, since the product has just left them in L2. */
template <class T, int N>
__global__ void __launch_bounds__(THREADS) gate(const T *in, const float *bias, uint32_t width, T *out)
{
    size_t row = gridDim.y - 1 - blockIdx.y, i = (blockIdx.x * THREADS + threadIdx.x) * N;
    hand_over();
    if (i >= width)
        return;
    Run<float, N> gates = load_run<N>(in + 2 * row * width + i),
                  ups = load_run<N>(in + (2 * row + 1) * width + i);
    Run<float, N> gate_bias = {}, up_bias = {};
    if (bias)
        gate_bias = load_run<N>(bias + i), up_bias = load_run<N>(bias + width + i);
#pragma unroll
    for (int j = 0; j < N; j++)
        gates.at[j] = silu(gates.at[j] + gate_bias.at[j]) * (ups.at[j] + up_bias.at[j]);
    store_run(out + row * width + i, gates);
}

template <class T, int N>
__global__ void __launch_bounds__(THREADS)
    add_bias(T *x, const float *bias, float scale, uint32_t width, uint32_t stride)
{
    size_t row = blockIdx.y, i = (blockIdx.x * THREADS + threadIdx.x) * N;
    hand_over();
    if (i >= width)
        return;
    Run<float, N> values = load_run<N>(x + row * stride + i), added = load_run<N>(bias + i);
#pragma unroll
    for (int j = 0; j < N; j++)
        values.at[j] += added.at[j] * scale;
    store_run(x + row * stride + i, values);
}

} // namespace

void launch_embed(const launch *on, const embed_args *args)
{
    with_runs(on->dtype, args->dim, [&](auto type, auto n) {
        launch_kernel(on, embed<decltype(type), n.value>, args->n_rows, THREADS, 0, *args);
    });
}

void launch_reorder(const launch *on, const void *in, const uint32_t *order, uint32_t n_rows, uint32_t width,
                    void *out)
{
    with_type(on->dtype, [&](auto type) {
        using T = decltype(type);
        launch_kernel(on, reorder<T>, dim3(DIV_UP(width, THREADS), n_rows), THREADS, 0, (const T *)in, order,
                      width, (T *)out);
    });
}

void launch_gate(const launch *on, const void *in, const float *bias, uint32_t n_rows, uint32_t width,
                 void *out)
{
    with_runs(on->dtype, width, [&](auto type, auto n) {
        using T = decltype(type);
        dim3 grid(DIV_UP(width, THREADS * n.value), n_rows);
        launch_kernel(on, gate<T, n.value>, grid, THREADS, 0, (const T *)in, bias, width, (T *)out);
    });
}

void launch_add_bias(const launch *on, void *x, enum dtype dtype, const float *bias, float scale,
                     uint32_t n_rows, uint32_t width, uint32_t stride)
{
    with_runs(dtype, width | stride, [&](auto type, auto n) {
        using T = decltype(type);
        dim3 grid(DIV_UP(width, THREADS * n.value), n_rows);
        launch_kernel(on, add_bias<T, n.value>, grid, THREADS, 0, (T *)x, bias, scale, width, stride);
    });
}
