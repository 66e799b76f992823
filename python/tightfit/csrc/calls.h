// The C functions as C++ likes them: exceptions, owners and vectors.

#pragma once

#include "framework.h"
#include "versions.h"

namespace tightfit {

inline void check(tightfit_status status) {
  TORCH_CHECK(status == TIGHTFIT_OK, "tightfit: ", tightfit_last_error());
}

// For a call that takes a block. Returns whether the block is tightfit's.
inline bool check_if_ours(tightfit_status status) {
  if (status != TIGHTFIT_INVALID_ARGUMENT) check(status);
  return status == TIGHTFIT_OK;
}

// Calls a function whose last parameter is its result.
template <typename Result, typename Function, typename... Arguments>
Result get(Function function, Arguments... arguments) {
  Result result{};
  check(function(arguments..., &result));
  return result;
}

// A visitor that appends to the vector which is its context.
template <typename Item>
void append(void* items, const Item* item) noexcept {
  static_cast<std::vector<Item>*>(items)->push_back(*item);
}

inline tightfit_stats pool_stats(DeviceIndex device) {
  tightfit_stats stats;
  check(tightfit_get_stats(device, &stats, sizeof stats));
  return stats;
}

inline std::optional<tightfit_block> find_block(const void* address) {
  tightfit_block block;
  bool is_ours = check_if_ours(tightfit_framework_find(const_cast<void*>(address), &block));
  return is_ours ? std::optional(block) : std::nullopt;
}

// One for each GPU that PyTorch can have.
template <typename Item>
class PerDevice {
 public:
  Item& operator[](DeviceIndex index) {
    if (C10_UNLIKELY(size_t(index) >= items_.size())) refuse(index);
    return items_[index];
  }

 private:
  C10_NOINLINE static void refuse(int index) { TORCH_CHECK(false, "tightfit: there is no GPU ", index); }

  std::array<Item, C10_COMPILE_TIME_MAX_GPUS> items_{};
};

}  // namespace tightfit
