-- The index of a Valkey store. Each call is atomic. A chunk's id is the SHA-1 of its key.
local meta, sorted, leaves, edges = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local data, operation = ARGV[1], ARGV[2]

local function get(id, field)
    return redis.call('HGET', meta, id .. field)
end

local function first_child(id)
    local edge = redis.call('ZRANGEBYLEX', edges, '(' .. id, '(' .. id .. '~', 'LIMIT', 0, 1)[1]
    return edge and edge:sub(41)
end

local function remove(id)
    local key, parent = get(id, 'key'), get(id, 'parent')
    redis.call('ZREM', leaves, id)
    redis.call('UNLINK', data .. id)
    if not key then return end
    redis.call('ZREM', sorted, key)
    redis.call('HINCRBY', meta, 'size', 0 - get(id, 'size'))
    redis.call('HDEL', meta, id .. 'key', id .. 'parent', id .. 'size', id .. 'start',
        id .. 'hits', id .. 'value')
    redis.call('ZREM', edges, parent .. id)
    if get(parent, 'value') and not first_child(parent) then
        redis.call('ZADD', leaves, get(parent, 'value'), parent)
    end
end

-- What nobody uses for 30 days goes, because no budget reaches the keys of a secret that is lost.
local function keep(...)
    for _, key in ipairs({ ... }) do redis.call('EXPIRE', key, 30 * 24 * 3600) end
end

local function advance(by)
    return tonumber(redis.call('HINCRBYFLOAT', meta, 'clock', by))
end

local function size()
    return tonumber(redis.call('HGET', meta, 'size') or 0)
end

-- A server with a maxmemory policy may evict a part of the index. The rest is then of no use.
local parts = redis.call('EXISTS', meta, sorted, leaves, edges)
if parts ~= 0 and parts ~= 4 then
    for _, key in ipairs(redis.call('ZRANGE', sorted, 0, -1)) do
        redis.call('UNLINK', data .. redis.sha1hex(key))
    end
    for _, edge in ipairs(redis.call('ZRANGE', edges, 0, -1)) do
        redis.call('UNLINK', data .. edge:sub(41))
    end
    redis.call('UNLINK', meta, sorted, leaves, edges)
end

if operation == 'size' then
    return size()
elseif operation == 'around' then
    local found = {}
    for _, side in ipairs({
        redis.call('ZREVRANGEBYLEX', sorted, '[' .. ARGV[3], '-', 'LIMIT', 0, 1),
        redis.call('ZRANGEBYLEX', sorted, '(' .. ARGV[3], '+', 'LIMIT', 0, 1),
    }) do
        local id = side[1] and redis.sha1hex(side[1])
        if id and get(id, 'key') then
            local parent = get(get(id, 'parent'), 'key') or ''
            found[#found + 1] = { side[1], parent, get(id, 'start'), get(id, 'hits') }
        end
    end
    return found
elseif operation == 'write' then
    local draft, key, parent_key, start = KEYS[5], ARGV[3], ARGV[4], ARGV[5]
    local worth, budget = tonumber(ARGV[6]), tonumber(ARGV[7])
    local id, parent = redis.sha1hex(key), redis.sha1hex(parent_key)
    local bytes = redis.call('STRLEN', draft)
    local fits = bytes > 0 and not get(id, 'key') and (parent_key == '' or get(parent, 'key'))
    while fits and size() + bytes > budget do
        local cheapest = redis.call('ZRANGE', leaves, 0, 1)
        local victim = cheapest[cheapest[1] == parent and 2 or 1]
        if victim then remove(victim) else fits = false end
    end
    if not fits then
        redis.call('UNLINK', draft)
        return get(id, 'key') and 1 or 0
    end
    local value = advance(string.format('%.17f', bytes / budget)) + worth
    redis.call('RENAME', draft, data .. id)
    redis.call('HSET', meta, id .. 'key', key, id .. 'parent', parent, id .. 'size', bytes,
        id .. 'start', start, id .. 'hits', 0, id .. 'value', value)
    redis.call('HINCRBY', meta, 'size', bytes)
    redis.call('ZADD', sorted, 0, key)
    redis.call('ZADD', edges, 0, parent .. id)
    redis.call('ZREM', leaves, parent)
    redis.call('ZADD', leaves, value, id)
    keep(data .. id, meta, sorted, leaves, edges)
    return 1
elseif operation == 'touch' then
    local clock = advance(ARGV[3])
    for n = 4, #ARGV, 3 do
        local id, value = ARGV[n], clock + ARGV[n + 2]
        if get(id, 'key') then
            redis.call('HSET', meta, id .. 'hits', ARGV[n + 1], id .. 'value', value)
            redis.call('ZADD', leaves, 'XX', value, id)
            keep(data .. id)
        end
    end
    keep(meta, sorted, leaves, edges)
    return 1
elseif operation == 'sweep' then
    for n = 5, #KEYS do
        if not get(KEYS[n]:sub(#data + 1), 'key') then redis.call('UNLINK', KEYS[n]) end
    end
    return 1
elseif operation == 'delete' then
    -- Children first, and a bounded number in a call, so that the server keeps serving.
    local path, removed = {}, 0
    while removed < 500 do
        if #path == 0 then
            local range = { '[' .. ARGV[3], '[' .. ARGV[4] }
            local key = redis.call('ZRANGEBYLEX', sorted, range[1], range[2], 'LIMIT', 0, 1)[1]
            if not key then return 0 end
            path[1] = redis.sha1hex(key)
            if not get(path[1], 'key') then redis.call('ZREM', sorted, key) end
        end
        local child = first_child(path[#path])
        if child then
            redis.call('ZREM', edges, path[#path] .. child)
            path[#path + 1] = child
        else
            remove(table.remove(path))
            removed = removed + 1
        end
    end
    for n = 2, #path do
        redis.call('ZADD', edges, 0, path[n - 1] .. path[n])
    end
    return 1
end
