/* Preloaded into a mount that is built with AddressSanitizer. The server and the workers end with
 * no check for leaks, so SIGRTMIN makes one check now, while it is idle, and answer the sender. */
#include <signal.h>
#include <stddef.h>

int __lsan_do_recoverable_leak_check(void) __attribute__((weak));

static void check(int number, siginfo_t *sender, void *context)
{
    (void)context;
    __lsan_do_recoverable_leak_check();
    kill(sender->si_pid, number);
}

__attribute__((constructor)) static void start(void)
{
    struct sigaction action = {.sa_sigaction = check, .sa_flags = SA_SIGINFO | SA_RESTART};
    if (__lsan_do_recoverable_leak_check)
        sigaction(SIGRTMIN, &action, NULL);
}
