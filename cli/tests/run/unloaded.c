/* A program that is not linked to the driver, and loads it only if it finds none. */
#include "driver.h"

int main(void) {
    void *everywhere[] = {RTLD_DEFAULT, dlopen(NULL, RTLD_NOW)};
    for (int i = 0; i < 2; i++) CHECK(!dlsym(everywhere[i], "cuGetProcAddress_v2") && dlerror());
    CHECK(dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL));
    for (int i = 0; i < 2; i++) {
        Dl_info place;
        CHECK(dladdr(dlsym(everywhere[i], "cuGetProcAddress_v2"), &place) && !dlerror());
        EQUAL(strstr(place.dli_fname, "libtightfit_preload") != NULL, has_tightfit());
    }
}
