// The small text files in /proc and /sys, and descriptors.
#ifndef HETRA_BASE_OS_FILE_H
#define HETRA_BASE_OS_FILE_H

#include "base/common.h"

// Reads as much as fits of the file whose path is formatted. False if it cannot be read.
bool hetra_file_read(char *text, size_t capacity, const char *path, ...) HETRA_PRINTF(3);

// Calls `visit` on each line, without its newline, until that returns true; and says if it did.
bool hetra_file_find(const char *path, bool (*visit)(char *line, void *context), void *context);

// The number after `key` and any blanks at the start of a line of `text`, or -1.
int64_t hetra_text_field(const char *text, const char *key);

// As open, with O_CLOEXEC, and as pread. They carry on after a signal, and the second reads less
// than `size` only at the end of the file.
int hetra_open(const char *path, int flags);
int64_t hetra_read_at(int descriptor, void *to, size_t size, int64_t offset);

// Closes a descriptor and sets it to -1, unless it is that already.
void hetra_close(int *descriptor);

// Peers learn of this process's end when its sockets and pipes close, so a forked child must not
// keep them open. A descriptor opened between these two calls, which hold forks off, is closed in
// every child until hetra_close. The second returns its argument, which may be -1, and keeps errno.
void hetra_private_descriptor_begin(void);
int hetra_private_descriptor_end(int descriptor);

#endif
