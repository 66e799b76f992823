// As much of a CUDA runtime as libc10_cuda and the cases need without a GPU. It is loaded before the
// real one. Writes and waits go on to the mock, which finds races and unmapped addresses.

#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstring>

namespace {

uintptr_t streams = 0x1000;
// PyTorch's own allocator gets addresses with no memory behind them.
uintptr_t addresses = uintptr_t(1) << 40;
thread_local int current = 0;

template <typename Value>
cudaError_t answer(Value* place, Value value) {
  *place = value;
  return cudaSuccess;
}

}  // namespace

extern "C" {

// The driver sets them. Each returns whether the mock agreed.
bool (*fill_on_mock)(cudaStream_t, void*, size_t, int);
bool (*read_on_mock)(void*, const void*, size_t);
bool (*finish_on_mock)();

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 2); }
cudaError_t cudaGetDevice(int* device) { return answer(device, current); }
cudaError_t cudaSetDevice(int device) { return answer(&current, device); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return answer(free, *total = size_t(80) << 30);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -1);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return answer(stream, reinterpret_cast<cudaStream_t>(streams += 64));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}

// The mock's streams are late without being held.
cudaError_t cudaLaunchHostFunc(cudaStream_t, cudaHostFn_t, void*) { return cudaSuccess; }

cudaError_t cudaDeviceSynchronize() { return finish_on_mock() ? cudaSuccess : cudaErrorUnknown; }

cudaError_t cudaMemsetAsync(void* start, int byte, size_t size, cudaStream_t stream) {
  return fill_on_mock(stream, start, size, byte) ? cudaSuccess : cudaErrorUnknown;
}

// To the host.
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  return read_on_mock(to, from, size) ? cudaSuccess : cudaErrorUnknown;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  return answer(&properties->totalGlobalMem, size_t(80) << 30);
}

cudaError_t cudaMalloc(void** start, size_t size) {
  addresses += size;
  return answer(start, reinterpret_cast<void*>(addresses - size));
}

cudaError_t cudaFree(void*) { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void*) { return answer(handle, {}); }
}
