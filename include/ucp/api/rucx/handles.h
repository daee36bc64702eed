/* Handles and the other small types that every topic uses. */
#ifndef RUCX_HANDLES_H
#define RUCX_HANDLES_H

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/types.h>

#include <ucs/config/types.h>
#include <ucs/memory/memory_type.h>
#include <ucs/sys/compiler_def.h>
#include <ucs/type/cpu_set.h>
#include <ucs/type/status.h>
#include <ucs/type/thread_mode.h>

/* One instance of the library: settings, devices and mapped memory. */
typedef struct ucp_context *ucp_context_h;

/* Settings for a context. */
typedef struct ucp_config ucp_config_t;

/* Owns endpoints and posted receives, and makes progress on them. */
typedef struct ucp_worker *ucp_worker_h;

/* A worker's address: bytes that may be copied anywhere, and that carry their own length. */
typedef struct ucp_address ucp_address_t;

/* An endpoint: the connection from one worker to another. */
typedef struct ucp_ep *ucp_ep_h;

/* Takes connections at a socket address. */
typedef struct ucp_listener *ucp_listener_h;

/* A connection that waits to be accepted or rejected. */
typedef struct ucp_conn_request *ucp_conn_request_h;

/* A mapped region of this process's memory. */
typedef struct ucp_mem *ucp_mem_h;

/* An unpacked key to a peer's region. */
typedef struct ucp_rkey *ucp_rkey_h;

/* A message that a probe took out of matching. */
typedef struct ucp_recv_desc *ucp_tag_message_h;

/* Local regions, in a form that GPU code reads. */
typedef struct ucp_device_local_mem_list *ucp_device_local_mem_list_h;

/* Remote regions, likewise. */
typedef struct ucp_device_remote_mem_list *ucp_device_remote_mem_list_h;

/* What a receive picks its message by. */
typedef uint64_t ucp_tag_t;

/* How a buffer is laid out: a class in the low bits, and its detail above them. */
typedef uint64_t ucp_datatype_t;

/* The room for the name of a context, a worker or an endpoint, with its terminator. */
#define UCP_ENTITY_NAME_MAX 32

#endif
