-- Print wrk's totals as JSON. A status of 400 or more counts as an error.
function done(summary)
    local e = summary.errors
    print(string.format('{"requests": %d, "bytes": %d, "microseconds": %d, "errors": %d}',
        summary.requests, summary.bytes, summary.duration,
        e.connect + e.read + e.write + e.status + e.timeout))
end

-- With the argument "distinct", no two requests have the same path.
-- With "closing", each has a new connection too.
function init(args)
    if args[1] == "closing" then
        wrk.headers["Connection"] = "close"
    end
    if args[1] ~= "same" then
        local before, after = wrk.format(nil, wrk.path .. "/@"):match("(.*)@(.*)")
        local count = 0
        request = function()
            count = count + 1
            return before .. count .. after
        end
    end
end
