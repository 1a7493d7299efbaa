-- Print wrk's totals as JSON. A status of 400 or more counts as an error.
function done(summary)
    local e = summary.errors
    print(string.format('{"requests": %d, "bytes": %d, "microseconds": %d, "errors": %d}',
        summary.requests, summary.bytes, summary.duration,
        e.connect + e.read + e.write + e.status + e.timeout))
end

-- With the argument "distinct", no two requests are the same, so no verdict or response can be reused.
function init(args)
    if args[1] == "distinct" then
        local before, after = wrk.format(nil, wrk.path .. "?n=@"):match("(.*)@(.*)")
        local count = 0
        request = function()
            count = count + 1
            return before .. count .. after
        end
    end
end
