// Makes an allocator a contender of the benchmark in ../allocator. protocol.rs there describes the
// requests and answers, and this file runs and times them as serve.rs does.
//
// A peer is built from a limit, or 0, and gives all its memory back when it is destroyed. It has
// `allocate`, which throws OutOfMemory, `free`, `trim`, `reserved` and `peak_reserved`.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <barrier>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <iostream>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

using Clock = std::chrono::steady_clock;

struct OutOfMemory {};
struct OutOfTime {};

inline void check(int status, const char* call) {
  if (status != 0) throw std::runtime_error(std::string(call) + " returned " + std::to_string(status));
}

struct Plan {
  std::uint64_t threads, passes, setup, trims, limit, patience_ms, operations;
};

struct Operation {
  std::uint64_t size;
  std::uint32_t slot;
  std::uint16_t stream;
  std::uint16_t is_free;
};
static_assert(sizeof(Operation) == 16);

// One thread's streams and live blocks, and the times of its passes.
class Job {
 public:
  std::vector<Clock::time_point> starts, ends;

  explicit Job(std::span<const Operation> operations) {
    for (const Operation& op : operations) {
      blocks_.resize(std::max<std::size_t>(blocks_.size(), op.slot + 1));
      while (streams_.size() <= op.stream) {
        check(cudaStreamCreateWithFlags(&streams_.emplace_back(), cudaStreamNonBlocking), "cudaStreamCreate");
      }
    }
  }
  Job(Job&&) = default;
  ~Job() {
    for (cudaStream_t stream : streams_) cudaStreamDestroy(stream);
  }

  template <class Peer>
  void run(Peer& peer, std::span<const Operation> operations, Clock::time_point deadline) {
    constexpr std::size_t batch = 256;
    for (std::size_t index = 0; index < operations.size(); ++index) {
      if (index % batch == 0 && Clock::now() > deadline) throw OutOfTime{};
      const Operation& op = operations[index];
      Block& block = blocks_[op.slot];
      if (op.is_free) {
        peer.free(std::exchange(block.address, nullptr), op.size, block.stream);
      } else {
        block = {peer.allocate(op.size, streams_[op.stream]), op.size, streams_[op.stream]};
      }
    }
  }

  template <class Peer>
  void free_all(Peer& peer) {
    for (Block& block : blocks_) {
      if (block.address) peer.free(std::exchange(block.address, nullptr), block.size, block.stream);
    }
  }

 private:
  struct Block {
    void* address;
    std::size_t size;
    cudaStream_t stream;
  };
  std::vector<cudaStream_t> streams_;
  std::vector<Block> blocks_;
};

template <class Peer>
std::string measure(const Plan& plan, std::span<const Operation> operations) {
  // The streams outlive the peer, which may wait for them.
  std::vector<Job> jobs;
  while (jobs.size() < plan.threads) jobs.emplace_back(operations);
  Peer peer(plan.limit);
  std::barrier together(plan.threads);
  std::atomic<const char*> stopped = nullptr;
  const auto deadline = Clock::now() + std::chrono::milliseconds(plan.patience_ms);
  auto work = [&](Job& job) {
    check(cudaFree(nullptr), "cudaFree");  // Binds the context to this thread.
    // Pass 0 is the set-up.
    for (std::uint64_t pass = 0; pass <= plan.passes && !stopped; ++pass) {
      together.arrive_and_wait();
      const auto start = Clock::now();
      try {
        job.run(peer, pass == 0 ? operations.first(plan.setup) : operations.subspan(plan.setup), deadline);
        if (pass > 0 && plan.trims) peer.trim();
      } catch (const OutOfMemory&) {
        stopped = "out of memory";
      } catch (const OutOfTime&) {
        stopped = "out of time";
      }
      job.ends.push_back(Clock::now());
      job.starts.push_back(start);
      together.arrive_and_wait();
    }
  };
  {
    std::vector<std::jthread> others;
    for (Job& job : std::span(jobs).subspan(1)) others.emplace_back(work, std::ref(job));
    work(jobs[0]);
  }

  std::string answer = std::to_string(peer.peak_reserved()) + " " + std::to_string(peer.reserved()) + " 0";
  for (Job& job : jobs) job.free_all(peer);
  if (stopped) return stopped.load();
  for (std::uint64_t pass = 1; pass <= plan.passes; ++pass) {
    auto start = Clock::time_point::max(), end = Clock::time_point::min();
    for (const Job& job : jobs) start = std::min(start, job.starts[pass]), end = std::max(end, job.ends[pass]);
    answer += " " + std::to_string(std::chrono::nanoseconds(end - start).count());
  }
  return answer;
}

template <class Peer>
void serve() {
  check(cudaFree(nullptr), "cudaFree");
  std::cout << "ready" << std::endl;
  for (Plan plan; std::fread(&plan, sizeof plan, 1, stdin) == 1;) {
    std::vector<Operation> operations(plan.operations);
    if (std::fread(operations.data(), sizeof(Operation), operations.size(), stdin) != operations.size()) {
      throw std::runtime_error("the request is cut off");
    }
    std::cout << measure<Peer>(plan, operations) << std::endl;
  }
}
