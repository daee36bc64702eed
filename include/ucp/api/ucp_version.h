/* The version of UCP that these headers describe. ucp_get_version tells the loaded library's. */
#ifndef RUCX_VERSION_H
#define RUCX_VERSION_H

#define UCP_API_MAJOR 1
#define UCP_API_MINOR 23

/* Versions as numbers that compare, as in `#if UCP_API_VERSION >= UCP_VERSION(1, 14)`. */
#define UCP_VERSION_MAJOR_SHIFT 24
#define UCP_VERSION_MINOR_SHIFT 16
#define UCP_VERSION(major, minor) ((major) << UCP_VERSION_MAJOR_SHIFT | (minor) << UCP_VERSION_MINOR_SHIFT)
#define UCP_API_VERSION UCP_VERSION(UCP_API_MAJOR, UCP_API_MINOR)

#endif
