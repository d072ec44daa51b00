#include "comm/rendezvous.h"

#include "base/os/process.h"
#include "comm/protocol.h"

hetra_status hetra_rendezvous(const hetra_meeting *meeting) {
  hetra_attendee self = {.meeting = meeting, .deadline = hetra_awake_time() + meeting->timeout};
  self.hello = hetra_word_compose(&self, HETRA_WORD_HELLO, meeting->prepared);
  const hetra_seat *seat = &meeting->seat;
  self.hello.site = seat->site;
  self.hello.set = hetra_seat_set(seat);
  self.hello.order = hetra_seat_order(seat);
  if (seat->members) self.hello.member = seat->members[seat->rank];
  hetra_cpu_share_get(&self.hello.cpus);
  self.hello.roster.processes[0].token = hetra_process_token();
  self.hello.roster.processes[0].id = hetra_process_id();
  self.address = hetra_venue_address(seat->venue);
  for (int32_t i = 0; i < HETRA_MAX_HOST_RANKS; i++) self.all[i] = (hetra_credentials){-1, -1};

  hetra_status status =
      seat->rank == seat->host ? hetra_rendezvous_host(&self) : hetra_rendezvous_guest(&self);
  for (int32_t i = 0; i < HETRA_MAX_HOST_RANKS; i++) hetra_credentials_close(&self.all[i]);
  return status;
}
