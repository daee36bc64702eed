/* The UCP interface of rucx, compatible in source and binary with that of UCX 1.23. Link with -lucp.
 *
 * A program makes a context, a worker in it, and an endpoint to each peer. It then starts operations
 * and calls ucp_worker_progress until they end. Two conventions hold throughout:
 *
 * - A structure opens with a mask of the fields in use. The library reads and writes only those.
 * - A call that returns ucs_status_ptr_t never waits. NULL means done, with no callback; an error is told
 *   by UCS_PTR_IS_ERR; anything else is a request, to be given back with ucp_request_free. Until the
 *   operation ends, its buffers belong to the library.
 */
#ifndef RUCX_UCP_H
#define RUCX_UCP_H

#include <ucp/api/rucx/context.h>
#include <ucp/api/rucx/datatype.h>
#include <ucp/api/rucx/endpoint.h>
#include <ucp/api/rucx/memory.h>
#include <ucp/api/rucx/message.h>
#include <ucp/api/rucx/request.h>
#include <ucp/api/rucx/worker.h>
#include <ucp/api/ucp_compat.h>

#endif
