// A libcuda.so.1 that asks Python for each of the driver's functions.
static void* (*resolve)(const char*);

void set_resolver(void* (*resolver)(const char*)) { resolve = resolver; }

int cuGetProcAddress_v2(const char* name, void** function, int version, unsigned long long flags, int* status) {
    *function = resolve(name);
    if (status) *status = !*function;
    return 0;
}
