/* Which threads may use an object. */
#ifndef RUCX_THREAD_MODE_H
#define RUCX_THREAD_MODE_H

/* One thread only, any thread but one at a time, or any threads at once. */
typedef enum {
    UCS_THREAD_MODE_SINGLE = 0,
    UCS_THREAD_MODE_SERIALIZED = 1,
    UCS_THREAD_MODE_MULTI = 2,
    UCS_THREAD_MODE_LAST = 3
} ucs_thread_mode_t;

#endif
