# Added at run time to a copy of Redis's test harness. It stops a test at the first command that
# stowq does not offer, rather than let it hang, and writes each test's outcome to a file.

namespace eval ::stowq {
    variable offered [split $::env(STOWQ_COMMANDS)]
    variable in_test 0
    variable lacking {}
    variable failure {}
}

# What a command needs that stowq lacks, if anything.
proc ::stowq::lacks {name arguments} {
    variable offered
    set subcommand "$name|[string tolower [lindex $arguments 0]]"
    if {$name ni $offered} {
        return $name
    } elseif {$name in {client config} && $subcommand ni $offered} {
        return [string map {| { }} $subcommand]
    } elseif {$name eq "select" && [lindex $arguments 0] != 0} {
        return "select [lindex $arguments 0]"
    } elseif {$name eq "zrange" && [lsearch -nocase -exact $arguments bylex] >= 0} {
        return "zrange bylex"
    }
}

rename ::redis::__dispatch__raw__ ::redis::original_dispatch
proc ::redis::__dispatch__raw__ {id method argv} {
    set name [string tolower $method]
    # These only choose how Redis lays data out in memory.
    if {$name eq "config" && [regexp {^(list|zset|stream)-} [lindex $argv 1]]} {
        return {{} 0}
    }
    set lacking [::stowq::lacks $name $argv]
    if {$lacking eq {} || [info commands ::redis::__method__$method] ne {}} {
        tailcall ::redis::original_dispatch $id $method $argv
    }
    # The harness's own housekeeping is dropped.
    if {$::stowq::in_test && [lrange "$name $argv" 0 1] ne "debug log"} {
        if {$::stowq::lacking eq {}} {set ::stowq::lacking $lacking}
        error "stowq does not offer $lacking"
    }
}

# Units that start together would otherwise pick the same port.
proc find_available_port {args} {
    set socket [socket -server {} -myaddr 127.0.0.1 0]
    set port [lindex [fconfigure $socket -sockname] 2]
    close $socket
    return $port
}

# Sharded channels need no cluster here.
rename tags_acceptable original_tags_acceptable
proc tags_acceptable {tags error} {
    if {"pubsubshard" in $tags} {set tags [lsearch -all -inline -not $tags external:skip]}
    tailcall original_tags_acceptable $tags $error
}

proc ::stowq::record {outcome name reason} {
    set file [open $::env(STOWQ_OUTCOMES) a]
    puts $file [join [list $outcome $name [regsub -all {\s+} $reason { }]] \t]
    close $file
}

rename send_data_packet original_send_data_packet
proc send_data_packet {fd status data args} {
    switch $status {
        testing {set ::stowq::in_test 1}
        skip {::stowq::record failed !$data "not run"}
        ignore {::stowq::record excluded $data "by its tags"}
        err {
            set ::stowq::failure "failed: $data"
            if {!$::stowq::in_test} {::stowq::record failed "outside any test" $data}
        }
    }
    original_send_data_packet $fd $status $data {*}$args
}

# A test that ended early must not leave its clients, or a transaction, to the next.
rename test original_test
proc test {name args} {
    lassign {0 {} {}} ::stowq::in_test ::stowq::lacking ::stowq::failure
    set last_client $::redis::id
    uplevel 1 [list original_test $name {*}$args]
    if {!$::stowq::in_test} return
    set ::stowq::in_test 0
    if {$::stowq::lacking ne {}} {
        ::stowq::record excluded $name "it uses [string toupper $::stowq::lacking]"
    } elseif {$::stowq::failure ne {}} {
        ::stowq::record failed $name $::stowq::failure
    } else {
        return [::stowq::record passed $name {}]
    }
    foreach id [array names ::redis::fd] {
        if {$id > $last_client} {catch {::redis::redisHandle$id close}}
    }
    reconnect
}
