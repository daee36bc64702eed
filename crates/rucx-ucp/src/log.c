/* The variadic half of ucs_log_dispatch; log.rs has the rest. */
#include <stdarg.h>
#include <stdio.h>

void rucx_log_line(const char *file, unsigned line, unsigned level, const char *message);

__attribute__((visibility("hidden")))
void rucx_log_format(const char *file, unsigned line, const char *function, unsigned level,
                     const void *component, const char *format, ...) {
    char message[2048] = "";
    va_list arguments;

    (void)function, (void)component;
    va_start(arguments, format);
    if (format) vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    rucx_log_line(file, line, level, message);
}
