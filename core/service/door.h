/* A job's attach socket, and the leases of the clients that came through it. */
#pragma once

#include "core/service/jobs.h"

/* Makes the socket and has a helper bind it. Returns PENDING, and later calls run_door_opened(),
 * unless it is open already. */
int door_open(struct job *job, struct error *error);
/* Leases outlive it. */
void door_close(struct door **door);
/* Closes it if it is not bound yet. */
void door_give_up(struct door **door);

/* For the job's describe(). A socket is kept once it is bound. */
void door_describe(struct job *job, struct fields *fields);
void leases_restore(void);

/* The helper's bind() arrives as a mknod. True if `pid` is that helper, and the node now exists. */
bool door_make_node(struct door *door, pid_t pid);
bool door_has_node(const struct door *door);

/* The socket's permission bits: connecting needs write permission. They follow the job's. */
mode_t door_mode(const struct job *job);
void door_set_mode(struct door *door, mode_t mode);

void door_show_clients(const struct door *door, struct buffer *out);
/* Appends a clause that names the clients, if there are any. */
void door_name_holders(const struct door *door, struct buffer *out);
size_t door_lease_count(void);

/* The helper. It never holds /dev/fuse, so a server that dies during a bind can still be reaped. */
int binder_main(void);

struct bind_request {
    char mountpoint[PATH_MAX], job[MAX_NAME_LENGTH + 1];
    dev_t device;
};
