// A host task on an asynchronous stream, beside an empty kernel on one of PoCL's in-order queues.
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <string.h>

#include "rounds.h"

typedef struct ours {
  hetra_stream *stream;
  int64_t launched;
  _Alignas(128) int64_t ran;  // the worker's, so on a line of its own
} ours;

static hetra_status count_run(void *ran) {
  ++*(int64_t *)ran;
  return HETRA_OK;
}

static void launch_tasks(void *context, int64_t count) {
  ours *state = context;
  for (int64_t i = 0; i < count; i++) {
    check(hetra_stream_launch(state->stream, count_run, &state->ran));
  }
  check(hetra_stream_synchronize(state->stream));
  state->launched += count;
}

static void launch_tasks_singly(void *context, int64_t count) {
  for (int64_t i = 0; i < count; i++) launch_tasks(context, 1);
}

typedef struct pocl {
  cl_command_queue queue;
  cl_kernel kernel;
} pocl;

static void check_opencl(cl_int error, const char *what) {
  if (error == CL_SUCCESS) return;
  fprintf(stderr, "bench: %s failed with OpenCL error %d\n", what, error);
  exit(1);
}

static cl_platform_id find_pocl(void) {
  cl_platform_id platforms[16];
  cl_uint count = 0;
  clGetPlatformIDs(16, platforms, &count);
  for (cl_uint i = 0; i < count && i < 16; i++) {
    char name[256] = "";
    clGetPlatformInfo(platforms[i], CL_PLATFORM_NAME, sizeof name, name, NULL);
    if (strstr(name, "Portable Computing Language")) return platforms[i];
  }
  fprintf(stderr, "bench: PoCL is not among the %u OpenCL platforms\n", count);
  exit(1);
}

static pocl open_pocl(void) {
  const char *source = "kernel void empty(void) {}";
  cl_device_id device;
  cl_int error;
  check_opencl(clGetDeviceIDs(find_pocl(), CL_DEVICE_TYPE_CPU, 1, &device, NULL), "finding a CPU");
  cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, &error);
  check_opencl(error, "making a context");
  cl_program program = clCreateProgramWithSource(context, 1, &source, NULL, &error);
  check_opencl(error, "reading the kernel");
  check_opencl(clBuildProgram(program, 1, &device, "", NULL, NULL), "building the kernel");
  pocl peer = {.kernel = clCreateKernel(program, "empty", &error)};
  check_opencl(error, "finding the kernel");
  peer.queue = clCreateCommandQueue(context, device, 0, &error);
  check_opencl(error, "making a queue");
  return peer;
}

static void launch_kernels(void *context, int64_t count) {
  const pocl *peer = context;
  const size_t one = 1;
  for (int64_t i = 0; i < count; i++) {
    check_opencl(
        clEnqueueNDRangeKernel(peer->queue, peer->kernel, 1, NULL, &one, &one, 0, NULL, NULL),
        "launching the kernel");
  }
  check_opencl(clFinish(peer->queue), "waiting for the queue");
}

static void launch_kernels_singly(void *context, int64_t count) {
  for (int64_t i = 0; i < count; i++) launch_kernels(context, 1);
}

int main(void) {
  pocl peer = open_pocl();
  ours state = {0};
  check(hetra_stream_create(hetra_cpu(0), 0, &state.stream));
  compare("host task, pipelined", "PoCL", (arm){launch_tasks, &state}, (arm){launch_kernels, &peer},
          10);
  compare("host task, synchronised", "PoCL", (arm){launch_tasks_singly, &state},
          (arm){launch_kernels_singly, &peer}, 10);
  hetra_stream_release(state.stream);
  if (state.ran == state.launched) return 0;
  fprintf(stderr, "bench: not every task ran exactly once\n");
  return 1;
}
