/* The server: the process that holds the tree. It has one thread, never loads CUDA, and never
 * touches a user's file. */
#pragma once

#include "core/service/settings.h"

/* From the keeper, with /dev/fuse. */
struct server_request {
    struct settings settings;
    char rescan_on[256];
};

/* To the keeper. */
enum { SERVER_READY, SERVER_FAILED /* a struct error */ };

int server_main(void);
