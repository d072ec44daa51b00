// hetra info: what the library finds on this machine.
#include <hetra/hetra.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "arguments.h"
#include "commands.h"

static const char help[] =
    "usage: hetra info [--json]\n"
    "\n"
    "Shows the library's version, the CPU kernels' instruction set, the back ends and the\n"
    "devices. HETRA_ISA forces an instruction set.\n"
    "\n"
    "      --json  print one JSON object\n"
    "  -h, --help  show this text\n";

// Gathered before anything is printed, so that a failure leaves no half of a JSON object.
typedef struct inventory {
  const char *isa;
  int32_t backend_count;
  int32_t device_count;
  hetra_backend_info backends[HETRA_MAX_DEVICE_TYPES];
  struct {
    hetra_label label;
    hetra_device_properties properties;
  } devices[HETRA_MAX_DEVICE_TYPES * HETRA_MAX_DEVICES];
} inventory;

static hetra_status gather(inventory *found) {
  HETRA_TRY(hetra_cpu_isa(&found->isa));
  found->backend_count = hetra_backend_count();
  for (hetra_device_type type = 0; type < found->backend_count; type++) {
    found->backends[type].struct_size = sizeof(hetra_backend_info);
    HETRA_TRY(hetra_backend_get_info(type, &found->backends[type]));
    for (hetra_device device = {type, 0}; device.index < hetra_device_count(type); device.index++) {
      hetra_device_properties *properties = &found->devices[found->device_count].properties;
      properties->struct_size = sizeof *properties;
      HETRA_TRY(hetra_device_get_properties(device, properties));
      found->devices[found->device_count++].label = hetra_device_label(device);
    }
  }
  return HETRA_OK;
}

static void print_text(const inventory *found) {
  printf("hetra %s\ninstruction set: %s\n\nback ends:\n", hetra_version(), found->isa);
  for (int32_t i = 0; i < found->backend_count; i++) {
    const hetra_backend_info *backend = &found->backends[i];
    printf("  %-10s version %s, collectives over %s\n", backend->name, backend->version,
           backend->communication_library);
  }
  puts("\ndevices:");
  for (int32_t i = 0; i < found->device_count; i++) {
    const hetra_device_properties *properties = &found->devices[i].properties;
    printf("  %-10s %s, %d core%s, %.1f GiB\n", found->devices[i].label.text, properties->name,
           properties->core_count, properties->core_count == 1 ? "" : "s",
           (double)properties->total_memory / (1 << 30));
  }
}

// The length of the well-formed UTF-8 character of several bytes at `text`, or 0.
static int wide_character_length(const unsigned char *text) {
  static const uint32_t least[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
  if (*text < 0xc0 || *text >= 0xf8) return 0;
  int length = 2 + (*text >= 0xe0) + (*text >= 0xf0);
  uint32_t code = *text & (0x7fU >> length);
  for (int i = 1; i < length; i++) {
    if ((text[i] & 0xc0) != 0x80) return 0;
    code = code << 6 | (text[i] & 0x3fU);
  }
  bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return code >= least[length] && code <= 0x10ffff && !surrogate ? length : 0;
}

// Drivers choose these strings, so they may hold anything.
static void print_member(const char *before, const char *key, const char *value) {
  printf("%s\"%s\": \"", before, key);
  for (const unsigned char *at = (const unsigned char *)value; at && *at; at++) {
    int length = wide_character_length(at);
    if (length) {
      fwrite(at, 1, (size_t)length, stdout);
      at += length - 1;
    } else if (*at < ' ' || *at >= 0x80) {
      printf("\\u%04x", *at < ' ' ? *at : 0xfffdU);
    } else {
      printf("%s%c", *at == '"' || *at == '\\' ? "\\" : "", *at);
    }
  }
  putchar('"');
}

static void print_json(const inventory *found) {
  print_member("{\n  ", "version", hetra_version());
  print_member(",\n  ", "isa", found->isa);
  printf(",\n  \"backends\": [");
  for (int32_t i = 0; i < found->backend_count; i++) {
    const hetra_backend_info *backend = &found->backends[i];
    print_member(i ? ",\n    {" : "\n    {", "name", backend->name);
    print_member(", ", "version", backend->version);
    print_member(", ", "communication_library", backend->communication_library);
    putchar('}');
  }
  printf("\n  ],\n  \"devices\": [");
  for (int32_t i = 0; i < found->device_count; i++) {
    const hetra_device_properties *properties = &found->devices[i].properties;
    print_member(i ? ",\n    {" : "\n    {", "device", found->devices[i].label.text);
    print_member(", ", "name", properties->name);
    printf(", \"core_count\": %d, \"total_memory\": %" PRId64 "}", properties->core_count,
           properties->total_memory);
  }
  puts("\n  ]\n}");
}

int info_command(int argc, char **argv) {
  enum { JSON = FIRST_LONG_OPTION };
  static const struct option options[] = {
      {"json", no_argument, NULL, JSON},
      {"help", no_argument, NULL, 'h'},
      {0},
  };
  void (*print)(const inventory *) = print_text;
  for (int option; (option = next_option(argc, argv, options)) != -1;) {
    switch (option) {
      case JSON: print = print_json; break;
      default: fputs(help, stdout); return EXIT_SUCCESS;
    }
  }
  refuse_operands(argc, argv);

  static inventory found;
  hetra_status status = gather(&found);
  if (status == HETRA_OK) print(&found);
  return exit_status(status);
}
