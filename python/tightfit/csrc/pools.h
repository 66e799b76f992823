// PyTorch's ids of private pools, their counts of users, and which streams allocate from them now.
//
// Nothing is allocated or freed under the lock, since that may take the GIL to name its line.

#pragma once

#include <map>

#include "calls.h"

namespace tightfit {

struct Pool {
  MempoolId_t id = kNoPool;
  std::shared_ptr<tightfit_private_pool> open;
  int users = 0;
  // Whether PyTorch's own allocator serves it.
  bool is_native = false;
  // Whether its free memory may serve any request that would otherwise fail.
  bool is_last_resort = false;
};

// Of one device.
class Pools {
 public:
  // Adds a user to a pool, which is made if it has none.
  void retain(DeviceIndex device, MempoolId_t id) {
    auto* made = get<tightfit_private_pool*>(tightfit_private_pool_create, device);
    Pool fresh{id, {made, tightfit_private_pool_destroy}};
    std::lock_guard lock(mutex_);
    pools_.try_emplace(id, fresh).first->second.users += 1;
  }

  void release(MempoolId_t id) {
    Pool last;
    std::lock_guard lock(mutex_);
    auto found = pools_.find(id);
    if (found == pools_.end() || --found->second.users > 0) return;
    last = std::move(found->second);
    pools_.erase(found);
  }

  // One with no users if there is none.
  Pool find(MempoolId_t id) {
    std::lock_guard lock(mutex_);
    return pools_.count(id) ? pools_.at(id) : Pool{};
  }

  void set(MempoolId_t id, bool Pool::*option, bool value) {
    std::lock_guard lock(mutex_);
    if (pools_.count(id)) pools_.at(id).*option = value;
  }

  std::vector<Pool> all() {
    std::vector<Pool> all;
    std::lock_guard lock(mutex_);
    for (const auto& [id, pool] : pools_) all.push_back(pool);
    return all;
  }

  // PyTorch's id for tightfit's.
  MempoolId_t id_of(uint64_t number) {
    if (number == 0) return kNoPool;
    std::lock_guard lock(mutex_);
    for (const auto& [id, pool] : pools_) {
      if (tightfit_framework_pool_id(pool.open.get()) == number) return id;
    }
    return kNoPool;
  }

  // Adds a user to a pool, and sends it the allocations on the streams that `filter` accepts. A pool
  // has one route at most, since PyTorch names only the pool when it ends one.
  void begin_route(DeviceIndex device, MempoolId_t id, std::function<bool(cudaStream_t)> filter) {
    retain(device, id);
    {
      std::lock_guard lock(mutex_);
      if (route_to(id) == routes_.end()) {
        routes_.emplace_back(id, std::move(filter));
        is_routing_ = true;
        return;
      }
    }
    release(id);
    TORCH_CHECK(false, "tightfit: a capture or use_mem_pool is already recording to mempool_id");
  }

  void end_route(MempoolId_t id) {
    Route ended;
    std::lock_guard lock(mutex_);
    auto found = route_to(id);
    TORCH_CHECK(found != routes_.end(), "tightfit: not currently recording to mempool_id");
    ended = std::move(*found);
    routes_.erase(found);
    is_routing_ = !routes_.empty();
  }

  bool is_routing() const { return is_routing_.load(std::memory_order_acquire); }

  // The pool for an allocation on this stream, if any. The innermost route wins.
  Pool route(cudaStream_t stream) {
    if (!is_routing()) return {};
    std::lock_guard lock(mutex_);
    for (auto route = routes_.rbegin(); route != routes_.rend(); ++route) {
      if (pools_.count(route->first) && route->second(stream)) return pools_.at(route->first);
    }
    return {};
  }

 private:
  using Route = std::pair<MempoolId_t, std::function<bool(cudaStream_t)>>;

  std::vector<Route>::iterator route_to(MempoolId_t id) {
    auto leads_there = [&](const Route& route) { return route.first == id; };
    return std::find_if(routes_.begin(), routes_.end(), leads_there);
  }

  std::atomic<bool> is_routing_{false};
  std::mutex mutex_;
  std::map<MempoolId_t, Pool> pools_;
  std::vector<Route> routes_;
};

}  // namespace tightfit
