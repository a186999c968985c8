/* The attach protocol, version 1. All numbers are little-endian.
 *
 * A client connects to a job's stream socket and sends a request. The reply comes with two
 * descriptors: the rank's tensor table and its memory. The connection is the lease. */
#pragma once

#include <stdint.h>

#define ATTACH_MAGIC UINT32_C(0x53464853) /* "SHFS" */
enum { ATTACH_VERSION = 1 };
enum { ATTACH_HOST, ATTACH_CUDA }; /* a sealed memfd, or a CUDA virtual-memory handle */

struct attach_request {
    uint32_t magic, version, rank, reserved;
};

struct attach_reply {
    uint32_t magic, version;
    int32_t errnum; /* if it is not 0, there is only the message */
    uint32_t kind;
    uint64_t size;                       /* of the memory */
    uint64_t tensor_count, extent_count; /* in the table */
    uint8_t uuid[16];                    /* of the GPU */
    char message[968];
};

/* The table holds the tensors, then their extents as int64_t, then their names. */
struct attach_tensor {
    uint64_t offset, bytes;     /* in the memory */
    uint64_t name, shape;       /* among the names, and among the extents, which rows may share */
    uint32_t name_length, dims; /* a NUL follows the name */
    char dtype[16];             /* as safetensors spells it */
};
