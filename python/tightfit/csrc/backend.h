// The option `backend` of PYTORCH_CUDA_ALLOC_CONF, which tightfit overrules.
//
// PyTorch picks its allocator by that option as it loads. Whenever it parses its settings later, it
// asserts that the option equals the current allocator's name. Parsing them before the swap would
// avoid that, but would miss settings that a program makes after importing torch. So the parser,
// which is in libc10_cuda, is told the name that it expects, and all other callers the true one.

#pragma once

#include <link.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "versions.h"

namespace tightfit {

class Backend {
 public:
  // Make it while PyTorch's own allocator is the current one.
  Backend() : replaced_(caching::name()) { dl_iterate_phdr(find_library, this); }

  std::string name_for(const void* caller) const {
    auto address = uintptr_t(caller);
    return start_ <= address && address < end_ ? replaced_ : "tightfit";
  }

  static void announce() {
    for (const char* variable : {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"}) {
      const char* settings = std::getenv(variable);
      if (!settings || !std::strstr(settings, "backend")) continue;
      std::fprintf(stderr, "tightfit serves PyTorch's CUDA memory, so `backend` in %s is ignored\n",
                   variable);
      return;
    }
  }

 private:
  // libc10_cuda is the library that holds the pointer to the current allocator.
  static int find_library(dl_phdr_info* library, size_t, void* backend) {
    uintptr_t start = UINTPTR_MAX, end = 0, inside = uintptr_t(&caching::allocator);
    for (int i = 0; i < library->dlpi_phnum; ++i) {
      const auto& segment = library->dlpi_phdr[i];
      if (segment.p_type != PT_LOAD) continue;
      start = std::min<uintptr_t>(start, library->dlpi_addr + segment.p_vaddr);
      end = std::max<uintptr_t>(end, library->dlpi_addr + segment.p_vaddr + segment.p_memsz);
    }
    if (inside < start || inside >= end) return 0;
    static_cast<Backend*>(backend)->start_ = start;
    static_cast<Backend*>(backend)->end_ = end;
    return 1;
  }

  std::string replaced_;
  uintptr_t start_ = 0, end_ = 0;
};

}  // namespace tightfit
