/* A library that wraps the next one of its kind, as preloaded ones do. */
#define _GNU_SOURCE
#include <dlfcn.h>

int layers(void) {
    int (*next)(void) = dlsym(RTLD_NEXT, "layers");
    return 1 + (next ? next() : 0);
}
