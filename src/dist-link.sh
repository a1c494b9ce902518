#!/bin/sh
# Wraps the linker for the static x86-64 binary, and drops code that heddle cannot reach but that
# the linker sees a reference to. Usage: dist-link.sh LINKER ARGUMENT...
set -eu

# std's backtrace printer needs the unwind tables that dist.ld discards. Replacing its body with
# `xor eax, eax; ret`, which returns Ok(()), frees the DWARF reader and the demangler.
for argument; do
	case $argument in *.rcgu.o) ;; *) continue ;; esac
	section=$(readelf -SW "$argument" | grep -o ' \.text\.[^ ]*DisplayBacktrace[^ ]*' | tr -d ' ')
	[ -n "$section" ] || continue
	printf '\061\300\303' >"$argument.stub"
	objcopy --remove-relocations="$section" "$argument"
	objcopy --update-section "$section=$argument.stub" "$argument"
	rm "$argument.stub"
done

# These glibc and libgcc functions become abort(). A name that this glibc lacks has no effect.
# Only floating-point conversions of printf and scanf call these; Rust has its own.
unreachable='__strtof_internal __strtod_internal __strtold_internal __strtof128_internal
	__printf_fp __printf_fphex'
# Only a locale other than "C" needs these, and heddle never calls setlocale.
unreachable="$unreachable _nl_find_domain _nl_load_domain __wcsmbs_load_conv __gconv_open"
# Only wide-character functions need these, and heddle calls none.
unreachable="$unreachable __gconv_transform_internal_ascii __gconv_transform_ascii_internal
	__gconv_btwoc_ascii __gconv_get_builtin_trans"
# A panic aborts, and no thread is cancelled.
for name in Resume ForcedUnwind RaiseException Backtrace FindEnclosingFunction GetCFA GetGR GetIP \
	GetIPInfo GetLanguageSpecificData GetRegionStart GetTextRelBase GetDataRelBase SetGR SetIP; do
	unreachable="$unreachable _Unwind_$name"
done
unreachable="$unreachable __gcc_personality_v0"
for symbol in $unreachable; do
	set -- "$@" "--wrap=$symbol" "--defsym=__wrap_$symbol=abort"
done

# Only glibc itself calls these string functions, on short strings, so their baseline SSE2 versions
# replace the ones for newer processors. If glibc lacks one, the Makefile's probe fails.
for baseline in strcasecmp_sse2 strcasecmp_l_sse2 strncasecmp_sse2 strncasecmp_l_sse2 strncmp_sse2 \
	strcmp_sse2 strchr_sse2 strchrnul_sse2 strrchr_sse2 strnlen_sse2 rawmemchr_sse2 \
	strcpy_sse2_unaligned stpcpy_sse2_unaligned strncpy_sse2_unaligned; do
	for variant in sse42 avx2 avx2_rtm evex; do
		symbol=__${baseline%%_sse2*}_$variant
		set -- "$@" "--wrap=$symbol" "--defsym=__wrap_$symbol=__$baseline"
	done
done
exec "$@"
