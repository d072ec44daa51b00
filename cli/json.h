#ifndef HETRA_CLI_JSON_H
#define HETRA_CLI_JSON_H

// Each prints `before` first. Drivers and file systems choose the values, so they may hold any
// bytes.
void print_json_string(const char *before, const char *value);
void print_json_member(const char *before, const char *key, const char *value);

#endif
