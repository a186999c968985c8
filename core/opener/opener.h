/* The opener: one job's helper, which has the rights of whoever wrote `run`. It expands paths,
 * parses headers, makes the plan, and feeds descriptors to the workers. */
#pragma once

#include "core/opener/caller.h"
#include "core/plan/planner.h"

enum {
    /* To the opener. */
    OPENER_REQUEST, /* an opener_request and the manifest; the caller's root */
    OPENER_FEED,    /* a socket to serve */
    /* From it. After the plan, a load also gets its companions. */
    OPENER_SCRIPT,     /* with lora=: the script that merges it */
    OPENER_PLAN,       /* the plan */
    OPENER_COMPANIONS, /* their pack */
    OPENER_ERROR,      /* a struct error */
};

struct opener_request {
    struct caller caller;
    dev_t own_mount;
    struct devices devices;
};

int opener_main(void);
