// The subcommands. Each takes the arguments from its own name on, and returns the exit status.
#ifndef HETRA_CLI_COMMANDS_H
#define HETRA_CLI_COMMANDS_H

#include <hetra/status.h>

#define COUNT_OF(array) (sizeof(array) / sizeof(__typeof__(*(array))))

int info_command(int argc, char **argv);
int run_command(int argc, char **argv);
int bench_command(int argc, char **argv);
int check_command(int argc, char **argv);

// The exit status for `status`, after printing the library's message if it is a failure.
int exit_status(hetra_status status);

#endif
