// The simulated driver objects to what the real one would, or else the other tests prove little.
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "scenarios.h"

static CUdeviceptr new_buffer(void) {
  CUdeviceptr buffer;
  driver(cuMemAlloc(&buffer, 4096));
  return buffer;
}

static CUevent new_driver_event(void) {
  CUevent event;
  driver(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  return event;
}

static void a_call_needs_the_right_context(hetra_device device) {
  CUdeviceptr buffer;
  driver_gives(cuMemAlloc(&buffer, 1), CUDA_ERROR_INVALID_CONTEXT);
  enter_context(device);
  CUevent event = new_driver_event();
  CUstream stream = engine_stream();
  enter_context(sibling_of(device));
  driver_gives(cuEventRecord(event, engine_stream()), CUDA_ERROR_INVALID_HANDLE);
  driver_gives(cuStreamQuery(stream), CUDA_ERROR_INVALID_HANDLE);
}

static void query_legacy(void *answer) { *(CUresult *)answer = cuStreamQuery(NULL); }

static void a_host_function_may_not_call_the_driver(hetra_device device) {
  CUresult answer = CUDA_SUCCESS;
  enter_context(device);
  driver(cuLaunchHostFunc(NULL, query_legacy, &answer));
  driver(cuStreamSynchronize(NULL));
  driver_gives(answer, CUDA_ERROR_NOT_PERMITTED);
}

static void the_host_cannot_read_device_memory(hetra_device device) {
  const hetra_view *values = new_floats(device, 1);
  pid_t child = fork();
  if (child == 0) _exit(*(volatile char *)values->data);
  int ending;
  waitpid(child, &ending, 0);
  expect(WIFSIGNALED(ending) && WTERMSIG(ending) == SIGSEGV, "the host read device memory");
}

static void a_kernel_that_strays_faults_its_context(hetra_device device) {
  hetra_view foreign = *new_floats(sibling_of(device), 100);
  foreign.storage = NULL;
  foreign.device = device;
  must(hetra_fill(1, &foreign, NULL));
  must_fail(hetra_device_synchronize(device), HETRA_ERROR_SYSTEM, "CUDA_ERROR_ILLEGAL_ADDRESS");
  enter_context(device);
  driver_gives(cuMemAlloc(&(CUdeviceptr){0}, 1), CUDA_ERROR_ILLEGAL_ADDRESS);
}

// With no gate or pause: only the scheduler stands between the two streams.
static void unordered_streams_run_in_either_order(hetra_device device) {
  enter_context(device);
  CUdeviceptr shared = new_buffer();
  char *bytes;
  driver(cuMemHostAlloc((void **)&bytes, 2, 0));
  int stale = 0, rounds = 64;
  for (int round = 1; round <= rounds; round++) {
    CUstream producer = engine_stream(), consumer = engine_stream();
    bytes[0] = (char)round;
    driver(cuMemcpyHtoDAsync(shared, &bytes[0], 1, producer));
    driver(cuMemcpyDtoHAsync(&bytes[1], shared, 1, consumer));
    driver(cuCtxSynchronize());
    stale += bytes[1] != round;
  }
  expect(stale > 0 && stale < rounds, "the consumer went first in %d of %d rounds", stale, rounds);
}

static void expect_ruined(CUstream stream, CUresult expected) {
  CUgraph graph;
  driver_gives(cuStreamEndCapture(stream, &graph), expected);
  driver(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
}

static void a_forbidden_call_ruins_a_capture(hetra_device device) {
  enter_context(device);
  CUstream stream = engine_stream(), side = engine_stream();
  CUevent outside = new_driver_event(), inside = new_driver_event();
  CUdeviceptr buffer = new_buffer();
  driver(cuEventRecord(outside, side));
  driver_gives(cuStreamBeginCapture(NULL, CU_STREAM_CAPTURE_MODE_GLOBAL),
               CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  driver(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  driver_gives(cuMemAlloc(&(CUdeviceptr){0}, 1), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  expect_ruined(stream, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);

  driver(cuThreadExchangeStreamCaptureMode(&(CUstreamCaptureMode){CU_STREAM_CAPTURE_MODE_RELAXED}));
  driver_gives(cuStreamQuery(stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  expect_ruined(stream, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  driver_gives(cuStreamWaitEvent(stream, outside, 0), CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
  expect_ruined(stream, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  driver(cuEventRecord(inside, stream));
  driver_gives(cuEventQuery(inside), CUDA_ERROR_CAPTURED_EVENT);
  expect_ruined(stream, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);

  driver(cuEventRecord(inside, stream));
  driver(cuStreamWaitEvent(side, inside, 0));
  driver(cuMemcpyDtoDAsync(buffer, buffer + 1, 1, side));
  expect_ruined(stream, CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
}

const check simulator_scenarios[] = {
    CHECK(a_call_needs_the_right_context),
    CHECK(a_host_function_may_not_call_the_driver),
    CHECK(the_host_cannot_read_device_memory),
    CHECK(a_kernel_that_strays_faults_its_context),
    CHECK(unordered_streams_run_in_either_order),
    CHECK(a_forbidden_call_ruins_a_capture),
    {0},
};
