// Times an allocator on a list of operations exactly as `tightfit replay` times its own: the same
// operations, one non-blocking stream for each of the trace's, and the same barriers between passes.
//
// usage: PROGRAM PEER THREADS PASSES < OPERATIONS
// Each line of OPERATIONS is "IS_FREE SLOT STREAM SIZE". Prints one JSON object.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstdint>
#include <iostream>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

inline void check(int status, const char* call) {
  if (status != 0) throw std::runtime_error(std::string(call) + " returned " + std::to_string(status));
}

struct Operation {
  std::size_t size;
  std::uint32_t slot;
  std::uint16_t stream;
  bool is_free;
};

inline std::vector<Operation> read_operations() {
  std::ios::sync_with_stdio(false);
  std::vector<Operation> operations;
  for (Operation op; std::cin >> op.is_free >> op.slot >> op.stream >> op.size;) operations.push_back(op);
  if (operations.empty()) throw std::runtime_error("no operations on standard input");
  return operations;
}

// One thread's streams and live blocks.
struct Job {
  std::vector<cudaStream_t> streams;
  std::vector<void*> blocks;

  explicit Job(const std::vector<Operation>& operations) {
    for (const Operation& op : operations) {
      blocks.resize(std::max<std::size_t>(blocks.size(), op.slot + 1));
      while (streams.size() <= op.stream) {
        check(cudaStreamCreateWithFlags(&streams.emplace_back(), cudaStreamNonBlocking), "cudaStreamCreate");
      }
    }
  }

  template <class Peer>
  void pass(Peer& peer, const std::vector<Operation>& operations) {
    for (const Operation& op : operations) {
      void*& block = blocks[op.slot];
      if (op.is_free) {
        peer.free(block, op.size, streams[op.stream]);
        block = nullptr;
      } else {
        block = peer.allocate(op.size, streams[op.stream]);
      }
    }
  }
};

template <class Peer>
void measure(Peer& peer, int threads, int passes) {
  using Clock = std::chrono::steady_clock;
  const std::vector<Operation> operations = read_operations();
  std::barrier together(threads);
  std::vector<double> nanoseconds;
  std::uint64_t first_pass_reserved = 0;
  auto work = [&](bool keeps_time) {
    check(cudaFree(nullptr), "cudaFree");  // Binds the context to this thread.
    Job job(operations);
    for (int pass = 0; pass < passes; ++pass) {
      together.arrive_and_wait();
      const auto start = Clock::now();
      job.pass(peer, operations);
      together.arrive_and_wait();
      if (keeps_time) nanoseconds.push_back(std::chrono::duration<double, std::nano>(Clock::now() - start).count());
      if (keeps_time && pass == 0) first_pass_reserved = peer.peak_reserved();
    }
  };
  std::vector<std::jthread> others;
  for (int thread = 1; thread < threads; ++thread) others.emplace_back(work, false);
  work(true);

  std::sort(nanoseconds.begin() + 1, nanoseconds.end());
  const double warm = nanoseconds.at(1 + (passes - 1) / 2) / static_cast<double>(operations.size() * threads);
  std::cout << "{\"peak_reserved_bytes\": " << peer.peak_reserved() << ", \"first_pass_ms\": " << nanoseconds[0] / 1e6
            << ", \"first_pass_reserved_bytes\": " << first_pass_reserved << ", \"warm_ns_per_op\": " << warm << "}\n";
}
