// PyTorch's side of the books: its live blocks, their statistics, and its streams and private pools.
//
// tightfit is never called under the lock, since an allocation may take the GIL to name its line.
// So whatever closes a stream or a pool when destroyed leaves the critical section first.

#pragma once

#include <c10/util/flat_hash_map.h>

#include <map>
#include <optional>
#include <unordered_map>

#include "history.h"
#include "tightfit.h"

namespace tightfit {

using c10::cuda::CUDAStream;

constexpr MempoolId_t kNoPool{0, 0};
// PyTorch's own rounding, and the size up to which it counts a block as small.
constexpr size_t kAlignment = 512;
constexpr size_t kSmall = 1 << 20;

// Calls a function of the C ABI, and throws its error.
template <typename Function, typename... Arguments>
void call(Function function, Arguments... arguments) {
  tightfit_error error;
  TORCH_CHECK(function(arguments..., &error) == TIGHTFIT_OK, "tightfit: ", error.message);
}

struct Stream {
  CUDAStream cuda;
  std::shared_ptr<tightfit_stream> open;
};

struct Pool {
  MempoolId_t id = kNoPool;
  std::shared_ptr<tightfit_pool> open;
  // As extents name it.
  uint64_t number = 0;
};

struct Block {
  size_t requested;
  Stream home;
  MempoolId_t pool;
  Context context;
  std::vector<Stream> users;

  size_t size() const { return (requested + kAlignment - 1) / kAlignment * kAlignment; }
};

class Ledger {
 public:
  // Whether it ever had a stream or a pool, and so may hold something to free. It takes no lock.
  bool was_used() const { return was_used_; }

  // PyTorch never destroys its own streams, so those stay open. It marks them by an id that is odd
  // or 0. An external one is open only while a block needs it.
  Stream open(CUDAStream cuda) {
    auto& known = device(cuda.device_index()).streams;
    bool is_own = cuda.id() == 0 || cuda.id() % 2 == 1;
    if (is_own) {
      std::lock_guard lock(mutex_);
      if (auto found = known.find(cuda.id()); found != known.end()) return {cuda, found->second};
    }
    was_used_ = true;
    tightfit_stream* opened = nullptr;
    call(tightfit_stream_open, cuda.device_index(), reinterpret_cast<uintptr_t>(cuda.stream()),
         &opened);
    Stream stream{cuda, {opened, [this, cuda](tightfit_stream* open) { close(cuda, open); }}};
    if (is_own) {
      std::lock_guard lock(mutex_);
      known.emplace(cuda.id(), stream.open);
    }
    return stream;
  }

  void add(void* address, Block block) {
    std::lock_guard lock(mutex_);
    count(block, &Stat::increase);
    blocks_.emplace(address, std::move(block));
  }

  std::optional<Block> remove(void* address) {
    std::lock_guard lock(mutex_);
    auto found = blocks_.find(address);
    if (found == blocks_.end()) return std::nullopt;
    std::optional<Block> block = std::move(found->second);
    blocks_.erase(found);
    count(*block, &Stat::decrease);
    return block;
  }

  std::optional<Block> find(void* address) {
    std::lock_guard lock(mutex_);
    auto found = blocks_.find(address);
    return found == blocks_.end() ? std::nullopt : std::optional(found->second);
  }

  void add_user(void* address, const Stream& user) {
    std::lock_guard lock(mutex_);
    auto found = blocks_.find(address);
    if (found == blocks_.end() || found->second.home.cuda == user.cuda) return;
    auto& users = found->second.users;
    auto is_user = [&](const Stream& known) { return known.cuda == user.cuda; };
    if (std::none_of(users.begin(), users.end(), is_user)) users.push_back(user);
  }

  // The device's blocks by address.
  std::map<uint64_t, Block> blocks_on(DeviceIndex index) {
    std::map<uint64_t, Block> blocks;
    std::lock_guard lock(mutex_);
    for (const auto& [address, block] : blocks_) {
      if (block.home.cuda.device_index() != index) continue;
      blocks.emplace(reinterpret_cast<uint64_t>(address), block);
    }
    return blocks;
  }

  template <typename Section>
  auto with_stats(DeviceIndex index, Section section) {
    std::lock_guard lock(mutex_);
    return section(device(index).stats);
  }

  // Adds a user to a pool, which is made if it has none.
  void retain_pool(DeviceIndex index, MempoolId_t id) {
    auto& pools = device(index).pools;
    was_used_ = true;
    tightfit_pool* opened = nullptr;
    call(tightfit_pool_open, index, &opened);
    Pool fresh{id, {opened, tightfit_pool_close}, tightfit_pool_id(opened)};
    std::lock_guard lock(mutex_);
    pools.try_emplace(id, Counted{fresh, 0}).first->second.users += 1;
  }

  void release_pool(DeviceIndex index, MempoolId_t id) {
    auto& pools = device(index).pools;
    Pool last;
    std::lock_guard lock(mutex_);
    auto found = pools.find(id);
    if (found == pools.end() || --found->second.users > 0) return;
    last = std::move(found->second.pool);
    pools.erase(found);
  }

  int pool_users(DeviceIndex index, MempoolId_t id) {
    auto& pools = device(index).pools;
    std::lock_guard lock(mutex_);
    return pools.count(id) ? pools.at(id).users : 0;
  }

  // PyTorch's id of each pool, by tightfit's.
  std::map<uint64_t, MempoolId_t> pool_ids(DeviceIndex index) {
    std::map<uint64_t, MempoolId_t> ids;
    std::lock_guard lock(mutex_);
    for (const auto& [id, counted] : device(index).pools) ids[counted.pool.number] = id;
    return ids;
  }

  // Adds a user to a pool, and sends it the allocations on the streams that `filter` accepts. A pool
  // has one route at most, since PyTorch names only the pool when it ends one.
  void begin_route(DeviceIndex index, MempoolId_t id, std::function<bool(cudaStream_t)> filter) {
    auto& own = device(index);
    retain_pool(index, id);
    {
      std::lock_guard lock(mutex_);
      if (own.route_to(id) == own.routes.end()) {
        own.routes.push_back({own.pools.at(id).pool, std::move(filter)});
        own.is_routing = true;
        return;
      }
    }
    release_pool(index, id);
    TORCH_CHECK(false, "tightfit: a capture or use_mem_pool is already recording to this pool");
  }

  void end_route(DeviceIndex index, MempoolId_t id) {
    auto& own = device(index);
    Route ended;
    decltype(own.unclosed) unclosed;
    {
      std::lock_guard lock(mutex_);
      auto found = own.route_to(id);
      TORCH_CHECK(found != own.routes.end(), "tightfit: no allocations are going to this pool");
      ended = std::move(*found);
      own.routes.erase(found);
      own.is_routing = !own.routes.empty();
      unclosed.swap(own.unclosed);
    }
    for (const auto& [cuda, waiting] : unclosed) {
      for (auto* open : waiting) close(cuda, open);
    }
  }

  bool is_routing(DeviceIndex index) { return device(index).is_routing; }

  // The pool for an allocation on this stream. The innermost route wins.
  Pool route(CUDAStream stream) {
    auto& own = device(stream.device_index());
    if (!own.is_routing) return {};
    std::lock_guard lock(mutex_);
    auto found = std::find_if(own.routes.rbegin(), own.routes.rend(),
                              [&](const Route& route) { return route.filter(stream.stream()); });
    return found == own.routes.rend() ? Pool{} : found->pool;
  }

 private:
  using Stat = c10::CachingAllocator::Stat;

  struct Counted {
    Pool pool;
    int users;
  };

  struct Route {
    Pool pool;
    std::function<bool(cudaStream_t)> filter;
  };

  struct Device {
    caching::DeviceStats stats;
    ska::flat_hash_map<c10::StreamId, std::shared_ptr<tightfit_stream>> streams;
    std::map<MempoolId_t, Counted> pools;
    std::vector<Route> routes;
    std::atomic<bool> is_routing{false};
    std::unordered_map<CUDAStream, std::vector<tightfit_stream*>> unclosed;

    std::vector<Route>::iterator route_to(MempoolId_t id) {
      return std::find_if(routes.begin(), routes.end(),
                          [&](const Route& route) { return route.pool.id == id; });
    }
  };

  // A block may have had work on the stream before its capture began, and no event can be put behind
  // that until the capture ends. So a capturing stream waits for the end of its route, or for its next
  // close outside a capture.
  void close(CUDAStream cuda, tightfit_stream* open) {
    auto& own = devices_[cuda.device_index()];
    auto status = cudaStreamCaptureStatusNone;
    if (own.is_routing) cudaStreamIsCapturing(cuda.stream(), &status);
    std::vector<tightfit_stream*> due;
    {
      std::lock_guard lock(mutex_);
      if (own.is_routing && status != cudaStreamCaptureStatusNone) {
        return own.unclosed[cuda].push_back(open);
      }
      if (auto waiting = own.unclosed.extract(cuda)) due = std::move(waiting.mapped());
    }
    std::for_each(due.begin(), due.end(), tightfit_stream_close);
    tightfit_stream_close(open);
  }

  Device& device(DeviceIndex index) {
    TORCH_CHECK(index >= 0 && size_t(index) < devices_.size(), "tightfit: there is no GPU ",
                int(index));
    return devices_[index];
  }

  void count(const Block& block, void (Stat::*change)(size_t)) {
    using Type = c10::CachingAllocator::StatType;
    auto& stats = devices_[block.home.cuda.device_index()].stats;
    Type by_size = block.size() <= kSmall ? Type::SMALL_POOL : Type::LARGE_POOL;
    for (Type type : {Type::AGGREGATE, by_size}) {
      (stats.allocation[size_t(type)].*change)(1);
      (stats.allocated_bytes[size_t(type)].*change)(block.size());
      (stats.requested_bytes[size_t(type)].*change)(block.requested);
    }
  }

  std::atomic<bool> was_used_{false};
  std::mutex mutex_;
  ska::flat_hash_map<void*, Block> blocks_;
  std::array<Device, C10_COMPILE_TIME_MAX_GPUS> devices_;
};

}  // namespace tightfit
