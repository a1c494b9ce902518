/* For the static binary, which never unwinds: see sys/crash.rs. */
SECTIONS { /DISCARD/ : { *(.eh_frame) *(.gcc_except_table*) } } INSERT AFTER .text;
