/* Uses libshardfs as a C program would: attach_probe JOB RANK [NAME] prints a line for each tensor
 * from its DLPack form. With NAME it detaches and then writes that tensor's bytes, which must be in
 * memory that the processor can read. */
#include <dlpack/dlpack.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "client/shardfs.h"

int main(int argc, char **argv)
{
    struct shardfs_rank *rank;
    int result = shardfs_attach(argv[1], (unsigned)strtoul(argv[2], NULL, 10), &rank);
    if (result < 0) {
        fprintf(stderr, "%s\n", shardfs_error());
        return -result;
    }
    if (argc > 3) {
        const struct shardfs_tensor *tensor = shardfs_find(rank, argv[3]);
        size_t bytes = tensor ? tensor->bytes : 0;
        DLManagedTensor *kept;
        result = shardfs_dlpack(rank, tensor, &kept);
        shardfs_detach(rank);
        if (result < 0)
            return -result;
        fwrite(kept->dl_tensor.data, 1, bytes, stdout);
        kept->deleter(kept);
        return 0;
    }
    for (size_t i = 0; i < shardfs_count(rank); i++) {
        const struct shardfs_tensor *tensor = shardfs_at(rank, i);
        DLManagedTensor *managed;
        if (shardfs_dlpack(rank, tensor, &managed) < 0)
            return 1;
        const DLTensor *view = &managed->dl_tensor;
        printf("%s %s device=%d code=%d bits=%d misaligned=%d shape=", tensor->name, tensor->dtype,
               view->device.device_type, view->dtype.code, view->dtype.bits,
               (int)((uintptr_t)view->data % 256));
        for (int dim = 0; dim < view->ndim; dim++)
            printf("%" PRId64 ",", view->shape[dim]);
        puts("");
        managed->deleter(managed);
    }
    shardfs_detach(rank);
    return 0;
}
