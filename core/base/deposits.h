/* Descriptors that a process leaves with its parent, under ids, for the next of its kind to claim.
 * The parent may be an older program, so these messages never change. One thread. */
#pragma once

#include "core/base/child.h"

enum {
    DEPOSIT_PUT,     /* the id and its descriptor, which replaces any other */
    DEPOSIT_DROP,    /* the id */
    DEPOSIT_LIST,    /* how many to skip; the answer has the next ids, with their descriptors */
    DEPOSIT_MESSAGES /* other messages on the same socket count from here */
};

/* The parent's side. Handles a message of one of those types. */
void deposits_serve(struct child *child, struct message *message);
void deposits_close_all(void);

/* The child's side. These block on PARENT_FD, and exit if the parent has gone. */
void deposit_put(uint64_t id, int fd);
void deposit_drop(uint64_t id);
/* Copies all that the parent holds. -EMFILE if they do not fit. */
int deposits_fetch(void);
/* Takes one of the copies, or gives -1. The parent goes on holding its own. */
int deposit_claim(uint64_t id);
void deposits_drop_unclaimed(void);
