// A wait-value is a barrier that waits for a user event. While one is pending, OpenCL leaves the
// release of anything but an event undefined.
#include <time.h>

#include "opencl.h"

#define SIGNAL_TRIES 200
#define NANOSECONDS_BETWEEN_TRIES 5000000

static void release_buffer(void *owner, void *buffer) {
  (void)owner;
  clReleaseMemObject(buffer);
}

static void release_queue(void *owner, void *queue) {
  (void)owner;
  clReleaseCommandQueue(queue);
}

void opencl_release_buffer(cl_mem buffer) { gpu_release_when_safe(release_buffer, NULL, buffer); }
void opencl_release_queue(cl_command_queue queue) {
  gpu_release_when_safe(release_queue, NULL, queue);
}

// Enqueuing and signalling each release a reference.
hetra_status driver_wait_value_create(driver_queue *queue, driver_wait_value **wait_value) {
  cl_int code;
  cl_event user_event = clCreateUserEvent(queue->device->context, &code);
  HETRA_TRY(opencl_status("clCreateUserEvent", code));
  hetra_status status = OPENCL(clRetainEvent, user_event);
  if (status == HETRA_OK) {
    *wait_value = (driver_wait_value *)user_event;
  } else {
    clReleaseEvent(user_event);
  }
  return status;
}

hetra_status driver_wait_value_enqueue(driver_queue *queue, driver_wait_value *wait_value) {
  cl_event user_event = (cl_event)wait_value, barrier;
  hetra_status status =
      OPENCL(clEnqueueBarrierWithWaitList, queue->handle, 1, &user_event, &barrier);
  clReleaseEvent(user_event);
  return opencl_queued(queue, status, &barrier);
}

// Nothing else can let the queue go on, so a shortage is waited out. But not for ever: a driver
// that has lost its device may give the same code.
void driver_wait_value_signal(driver_wait_value *wait_value) {
  for (int i = 0; i < SIGNAL_TRIES; i++) {
    if (clSetUserEventStatus((cl_event)wait_value, CL_COMPLETE) == CL_SUCCESS) break;
    nanosleep(&(struct timespec){.tv_nsec = NANOSECONDS_BETWEEN_TRIES}, NULL);
  }
  clReleaseEvent((cl_event)wait_value);
}

void driver_wait_value_discard(driver_wait_value *wait_value) {
  clReleaseEvent((cl_event)wait_value);
  clReleaseEvent((cl_event)wait_value);
}
