/* Preloaded into a mount that is built with AddressSanitizer. Its lasting helpers end with no check
 * for leaks, so SIGRTMIN makes one check now, and send the same signal back. */
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>

#include "tests/drivers/faults.h"

int __lsan_do_recoverable_leak_check(void) __attribute__((weak));

static sem_t asked;
static _Atomic pid_t asker;

/* The signal may have interrupted the allocator, so the check has a thread of its own. */
static void on_signal(int number, siginfo_t *sender, void *context)
{
    (void)number;
    (void)context;
    asker = sender->si_pid;
    sem_post(&asked);
}

static void *check(void *unused)
{
    while (TEMP_FAILURE_RETRY(sem_wait(&asked)) == 0) {
        __lsan_do_recoverable_leak_check();
        kill(asker, SIGRTMIN);
    }
    return unused;
}

__attribute__((constructor)) static void start(int argc, char **argv)
{
    const char *role = role_in(argc, argv);
    if (!__lsan_do_recoverable_leak_check ||
        !(equal(role, "server") || equal(role, "worker") || equal(role, "monitor")))
        return;
    struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_RESTART};
    sigset_t all, before;
    pthread_t thread;
    sem_init(&asked, 0, 0);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, check, NULL) == 0)
        sigaction(SIGRTMIN, &action, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}
