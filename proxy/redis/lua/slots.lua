-- Carries messages between the replicas and each pool's scheduler, and never chooses. It keeps the entries
-- for the next scheduler, and counts the slots on each server. proxy/scheduling/messages.py has the forms.

local function scheduler_of(pool)
  return redis.call('HGET', schedulers, pool)
end

local function tell_scheduler(pool, ...)
  local scheduler = scheduler_of(pool)
  if scheduler then
    send(scheduler, 'scheduler:' .. pool, { ... })
  end
end

steps.tell_scheduler = tell_scheduler

local function count_slots(entry, sign)
  if entry and entry.slots_given then
    add(key('slots', entry.pool), entry.slots_given.server, sign * entry.slots_given.slots)
  end
end

local function put_entry(holder, entry)
  local before = pop(key('entries', holder), entry.id)
  entry.replica, entry.at = holder, before and before.at or now
  redis.call('HSET', key('entries', holder), entry.id, cjson.encode(entry))
  count_slots(before, -1)
  count_slots(entry, 1)
  tell_scheduler(entry.pool, 'entry', entry)
end

local function end_entry(holder, id)
  local entry = pop(key('entries', holder), id)
  if entry then
    count_slots(entry, -1)
    tell_scheduler(entry.pool, 'end', { id = id, replica = holder })
  end
end

function steps.put_entry(entry)
  put_entry(replica, entry)
end

function steps.end_entry(id)
  end_entry(replica, id)
end

-- Gives a waiting ticket its slots, and places its hold. Without room, the scheduler hears that it still waits.
local function give(holder, id, slots, hold)
  local entry = cjson.decode(redis.call('HGET', key('entries', holder), id) or 'false')
  if not entry or entry.slots_given then
    return
  end
  local limit = slots.max_active == cjson.null and math.huge or slots.max_active
  if opens_in() > 0 or count(key('slots', entry.pool), slots.server) + slots.slots > limit then
    return tell_scheduler(entry.pool, 'entry', entry)
  end
  -- The hold belongs to the ticket's replica, though the scheduler may be the caller.
  local caller, held = replica, false
  replica, hold = holder, hold or entry.hold
  held = hold ~= cjson.null and steps.hold(unpack(hold)).placed
  replica, entry.slots_given, entry.hold = caller, slots, nil
  put_entry(holder, entry)
  send(holder, 'replica:' .. entry.pool, { 'dispatch', id, slots, held })
end

function steps.take(id, slots, hold)
  give(replica, id, slots, hold)
end

-- The word of a deposed scheduler goes no further.
function steps.decide(pool, recipient, kind, id, ...)
  if scheduler_of(pool) ~= replica then
    return
  elseif kind == 'dispatch' then
    give(recipient, id, ...)
  else
    send(recipient, 'replica:' .. pool, { kind, id, ... })
  end
end

local function resign(holder, pool)
  if scheduler_of(pool) == holder then
    redis.call('HDEL', schedulers, pool)
    publish('renew', true)
  end
end

function steps.resign(pool)
  resign(replica, pool)
end

-- Says whether the caller has the pool's lease. A holder loses it once its own has less than `margin` left.
function steps.claim(pool, margin)
  local holder = scheduler_of(pool)
  if holder ~= replica then
    if opens_in() > 0 or holder and (tonumber(redis.call('ZSCORE', leases, holder)) or 0) - margin > now then
      return false
    end
    redis.call('HSET', schedulers, pool, replica)
    local entries = {}
    for _, other in ipairs(redis.call('HKEYS', sessions)) do
      for _, stored in ipairs(redis.call('HVALS', key('entries', other))) do
        local entry = cjson.decode(stored)
        entries[#entries + 1] = entry.pool == pool and entry or nil
      end
    end
    tell_scheduler(pool, 'lease', entries)
  end
end

releasers[#releasers + 1] = function(holder)
  for _, pool in ipairs(redis.call('HKEYS', schedulers)) do
    resign(holder, pool)
  end
  for _, id in ipairs(redis.call('HKEYS', key('entries', holder))) do
    end_entry(holder, id)
  end
end
