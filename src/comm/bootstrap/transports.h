// Finding and loading transport modules. transports/mpi is an example of one.
#ifndef HETRA_COMM_BOOTSTRAP_TRANSPORTS_H
#define HETRA_COMM_BOOTSTRAP_TRANSPORTS_H

#include "base/common.h"
#include "hetra/transport.h"

// Asks the modules in turn. HETRA_ERROR_NO_TRANSPORT comes with why each did not suit.
HETRA_MUST_CHECK hetra_status hetra_transports_connect(hetra_transport_request *request,
                                                       hetra_transport *transport);

#endif
