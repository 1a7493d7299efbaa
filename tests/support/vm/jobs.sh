#!/bin/sh
# Runs each script that the second serial port names, and sends a dot there when it is ready for the next.
exec 3<>/dev/ttyS1
stty raw -echo <&3
while printf . >&3 && read -r job <&3; do
    job=/share/.jobs/$job
    sh -e "$job" </dev/null >"$job.output" 2>&1 3>&-
    echo $? >"$job.status"
done
