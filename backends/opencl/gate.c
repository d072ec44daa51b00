// A gate is a barrier that waits for a user event. While one is shut, OpenCL leaves the release of
// anything but an event undefined.
#include <time.h>

#include "opencl.h"

#define OPENING_TRIES 200
#define NANOSECONDS_BETWEEN_TRIES 5000000

static void release_buffer(void *owner, void *buffer) {
  (void)owner;
  clReleaseMemObject(buffer);
}

static void release_queue(void *owner, void *queue) {
  (void)owner;
  clReleaseCommandQueue(queue);
}

void opencl_release_buffer(cl_mem buffer) { gpu_release_when_open(release_buffer, NULL, buffer); }
void opencl_release_queue(cl_command_queue queue) {
  gpu_release_when_open(release_queue, NULL, queue);
}

// Shutting and opening each release a reference.
hetra_status driver_gate_create(driver_queue *queue, driver_gate **gate) {
  cl_int code;
  cl_event opening = clCreateUserEvent(queue->device->context, &code);
  HETRA_TRY(opencl_status("clCreateUserEvent", code));
  hetra_status status = OPENCL(clRetainEvent, opening);
  if (status == HETRA_OK) {
    *gate = (driver_gate *)opening;
  } else {
    clReleaseEvent(opening);
  }
  return status;
}

hetra_status driver_gate_shut(driver_queue *queue, driver_gate *gate) {
  cl_event opening = (cl_event)gate, barrier;
  hetra_status status = OPENCL(clEnqueueBarrierWithWaitList, queue->handle, 1, &opening, &barrier);
  clReleaseEvent(opening);
  return opencl_queued(queue, status, &barrier);
}

// Nothing else can let the queue go on, so a shortage is waited out. But not for ever: a driver
// that has lost its device may give the same code.
void driver_gate_open(driver_gate *gate) {
  for (int i = 0; i < OPENING_TRIES; i++) {
    if (clSetUserEventStatus((cl_event)gate, CL_COMPLETE) == CL_SUCCESS) break;
    nanosleep(&(struct timespec){.tv_nsec = NANOSECONDS_BETWEEN_TRIES}, NULL);
  }
  clReleaseEvent((cl_event)gate);
}

void driver_gate_discard(driver_gate *gate) {
  clReleaseEvent((cl_event)gate);
  clReleaseEvent((cl_event)gate);
}
