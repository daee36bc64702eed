/* For programs that include the types by this name. They come with the rest of the interface. */
#include <ucp/api/ucp.h>
