#include "core/census/nvml.h"

#include "core/base/system.h"

#define SYMBOL(name, ...) {#name, offsetof(struct nvml, name)},

int nvml_open(struct nvml *nvml, struct error *error)
{
    static const struct symbol symbols[] = {NVML_FUNCTIONS(SYMBOL)};
    TRY(load_library("libnvidia-ml.so.1", symbols, COUNT(symbols), nvml, error));
    int result = nvml->nvmlInit_v2();
    return result ? FAIL(error, EIO, "NVML did not initialise: error %d", result) : 0;
}
