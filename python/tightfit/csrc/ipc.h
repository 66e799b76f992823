// The handles by which PyTorch sends a tensor to another process.

#pragma once

#include <cstring>

#include "calls.h"

namespace tightfit::ipc {

// PyTorch's own handles start with their version. It refuses this one as from the future, and says so.
inline const std::string kPrefix = "\x7ftightfit 1";

// A plain region gets CUDA's own handle, which any PyTorch can open.
inline caching::ShareableHandle share(void* address, const tightfit_block& block) {
  auto bytes_of = [](const auto& handle) {
    return std::string(reinterpret_cast<const char*>(&handle), sizeof handle);
  };
  if (!block.region) {
    return {0, kPrefix + bytes_of(get<tightfit_ipc_handle>(tightfit_ipc_share, address))};
  }
  cudaIpcMemHandle_t handle;
  C10_CUDA_CHECK(cudaIpcGetMemHandle(&handle, block.region));
  return {static_cast<char*>(address) - static_cast<char*>(block.region), bytes_of(handle)};
}

// Null if the handle is one of PyTorch's own.
inline std::shared_ptr<void> open(const std::string& bytes) {
  tightfit_ipc_handle handle;
  if (bytes.size() != kPrefix.size() + sizeof handle || bytes.rfind(kPrefix, 0) != 0) return nullptr;
  std::memcpy(&handle, bytes.data() + kPrefix.size(), sizeof handle);
  tightfit_ipc_mapping* mapping = nullptr;
  auto block = get<void*>(tightfit_ipc_open, c10::cuda::current_device(), &handle, &mapping);
  return {block, [mapping](void*) { tightfit_ipc_close(mapping); }};
}

}  // namespace tightfit::ipc
