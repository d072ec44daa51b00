// A gate makes the stream wait for a pinned word, which the stream's own thread raises. A driver's
// host function would not do: it may not call CUDA, may share its thread with other streams'
// functions, and is dropped if the device faults.
#include "internal.h"

#define GATES_PER_BLOCK 1024

static pthread_mutex_t spares_lock = PTHREAD_MUTEX_INITIALIZER;
static driver_gate *spares;

static hetra_status add_spares(void) {
  void *memory;
  HETRA_TRY(cuda_pin(GATES_PER_BLOCK * sizeof(driver_gate), &memory));
  for (driver_gate *gate = memory; gate < (driver_gate *)memory + GATES_PER_BLOCK; gate++) {
    *gate = (driver_gate){.next_spare = spares};
    spares = gate;
  }
  return HETRA_OK;
}

hetra_status cuda_gate_take(driver_gate **gate) {
  pthread_mutex_lock(&spares_lock);
  hetra_status status = spares ? HETRA_OK : add_spares();
  *gate = spares;
  if (spares) spares = spares->next_spare;
  pthread_mutex_unlock(&spares_lock);
  return status;
}

void cuda_gate_give_back(driver_gate *gate) {
  pthread_mutex_lock(&spares_lock);
  gate->next_spare = spares;
  spares = gate;
  pthread_mutex_unlock(&spares_lock);
}

hetra_status driver_gate_create(driver_queue *queue, driver_gate **gate) {
  *gate = queue->gate;
  return HETRA_OK;
}

hetra_status driver_gate_shut(driver_queue *queue, driver_gate *gate) {
  QUEUE_SCOPE(queue);
  return CUDA(cuStreamWaitValue32, queue->handle, cuda_address(&gate->opened, 0), ++gate->shut,
              CU_STREAM_WAIT_VALUE_GEQ);  // which is cyclic
}

// The release lets the device see what the task wrote to pinned memory.
void driver_gate_open(driver_gate *gate) {
  atomic_fetch_add_explicit(&gate->opened, 1, memory_order_release);
}

void driver_gate_discard(driver_gate *gate) { (void)gate; }
