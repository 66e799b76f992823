// A convolution, with a new output and workspace from cudaMalloc in each round.
#include <cudnn.h>

#include <cmath>

#include "rounds.hpp"

constexpr int BATCH = 64, CHANNELS = 64, SIDE = 112;
constexpr size_t VALUES = size_t{BATCH} * CHANNELS * SIDE * SIDE;
constexpr auto ALGORITHM = CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM;
// With channels first, cuDNN sizes its workspace by the GPU's memory, and so never needs overflow.
constexpr auto LAYOUT = CUDNN_TENSOR_NHWC;

struct Job {
    float *input = upload_pattern(VALUES), *weights = upload_pattern(CHANNELS * CHANNELS * 9);
    cudnnHandle_t cudnn;
    cudnnTensorDescriptor_t images;
    cudnnFilterDescriptor_t filter;
    cudnnConvolutionDescriptor_t convolution;
    size_t workspace_bytes;

    Job() {
        CHECK(cudnnCreate(&cudnn));
        CHECK(cudnnCreateTensorDescriptor(&images));
        CHECK(cudnnSetTensor4dDescriptor(images, LAYOUT, CUDNN_DATA_FLOAT, BATCH, CHANNELS,
                                         SIDE, SIDE));
        CHECK(cudnnCreateFilterDescriptor(&filter));
        CHECK(cudnnSetFilter4dDescriptor(filter, CUDNN_DATA_FLOAT, LAYOUT, CHANNELS,
                                         CHANNELS, 3, 3));
        CHECK(cudnnCreateConvolutionDescriptor(&convolution));
        CHECK(cudnnSetConvolution2dDescriptor(convolution, 1, 1, 1, 1, 1, 1, CUDNN_CROSS_CORRELATION,
                                              CUDNN_DATA_FLOAT));
        CHECK(cudnnGetConvolutionForwardWorkspaceSize(cudnn, images, filter, convolution, images,
                                                      ALGORITHM, &workspace_bytes));
    }

    double round() {
        const float one = 1, zero = 0;
        void *output, *workspace;
        CHECK(cudaMalloc(&output, VALUES * sizeof(float)));
        CHECK(cudaMalloc(&workspace, workspace_bytes));
        CHECK(cudnnConvolutionForward(cudnn, &one, images, input, filter, weights, convolution,
                                      ALGORITHM, workspace, workspace_bytes, &zero, images, output));
        // The end of each image, so that a part of the output on the host counts too.
        constexpr size_t IMAGE = VALUES / BATCH * sizeof(float), ROW = SIDE * sizeof(float);
        float rows[BATCH * SIDE];
        CHECK(cudaMemcpy2D(rows, ROW, static_cast<char*>(output) + IMAGE - ROW, IMAGE, ROW, BATCH,
                           cudaMemcpyDeviceToHost));
        CHECK(cudaFree(workspace));
        CHECK(cudaFree(output));
        double total = 0;
        for (float value : rows) total += std::fabs(value);
        return total;
    }
};

int main() { return serve<Job>(); }
