// The table, and the module's entry point.
#include <stdio.h>

#include "toy.h"

#define DLPACK_EXTENSION_DEVICE 12  // kDLExtDev, which DLPack keeps for experiments

static int32_t device_count(void) { return TOY_DEVICES; }

static hetra_status device_properties(int32_t device, hetra_device_properties *properties) {
  snprintf(properties->name, sizeof properties->name, "Toy accelerator %c", 'A' + device);
  properties->total_memory = TOY_CAPACITY;
  properties->core_count = 1;
  properties->capability_major = 1;
  for (int dtype = HETRA_F32; dtype <= HETRA_BOOL; dtype++) {
    properties->dtypes |= UINT64_C(1) << dtype;
  }
  return HETRA_OK;
}

// It has no stream or event slots, so Hetra supplies its own: see hetra_host_streams().
static const hetra_backend toy = {
    .struct_size = sizeof(hetra_backend),
    .abi = HETRA_BACKEND_ABI,
    .flags = HETRA_BACKEND_SET_DEVICE,
    .name = "toy",
    .version = "1.0",
    .communication_library = "none",
    .dlpack_type = DLPACK_EXTENSION_DEVICE,

    .device_count = device_count,
    .device_properties = device_properties,
    .device_free_memory = toy_device_free_memory,

    .allocate = toy_allocate,
    .free = toy_free,
    .copy = toy_copy,

    .kernels = UINT64_C(1) << HETRA_KERNEL_FILL,
    .kernel_launch = toy_kernel_launch,
};

HETRA_BACKEND_MODULE(toy);
