// A library that allocates MIB mebibytes. It is built twice, with the same layout and other names.
int cuMemAlloc_v2(unsigned long long*, unsigned long);

__attribute__((noinline)) static int NAME(void) {
    unsigned long long block;
    return cuMemAlloc_v2(&block, MIB << 20);  // @plugin
}

int start(void) { return NAME(); }
