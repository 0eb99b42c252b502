-- Slots held, demand (the waiting tickets) and fair-share usage. fairshare/ decides who goes next: this only
-- keeps the counts, refuses what they do not allow, and tells every replica of each change.
-- proxy/scheduling/mirror.py describes a ticket.

local function announce(pool, kind, event)
  publish('pool:' .. pool, { kind, event })
end

local function count_ticket(ticket, sign)
  if ticket.server then
    local slots = key('slots', ticket.pool)
    add(slots, 'server:' .. ticket.server, sign * ticket.slots)
    add(slots, 'org:' .. ticket.org, sign * ticket.slots)
    if not ticket.borrowed then
      add(slots, 'within:' .. ticket.org, sign * ticket.slots)
    end
  else
    local demand = cjson.encode({ ticket.org, ticket.slots, ticket.reserved })
    for _, server in ipairs(ticket.servers) do
      add(key('demand', ticket.pool, server), demand, sign)
    end
  end
end

local function release_ticket(holder, id)
  local ticket = pop(key('tickets', holder), id)
  if ticket then
    count_ticket(ticket, -1)
  end
  return ticket
end

local function end_ticket(holder, id)
  local ticket = release_ticket(holder, id)
  if ticket then
    announce(ticket.pool, 'gone', id)
  end
end

-- Whether another organisation has a waiting ticket that fits both the free slots and its own reservation.
local function owner_waits(ticket, free)
  for _, demand in ipairs(redis.call('HKEYS', key('demand', ticket.pool, ticket.server))) do
    local org, slots, reserved = unpack(cjson.decode(demand))
    if org ~= ticket.org and slots <= free then
      if count(key('slots', ticket.pool), 'org:' .. org) + slots <= reserved then
        return true
      end
    end
  end
  return false
end

local function allows(ticket, max_active, within_share, borrowing, in_service)
  local slots = key('slots', ticket.pool)
  local free = max_active == cjson.null and math.huge or max_active - count(slots, 'server:' .. ticket.server)
  if ticket.slots > free then
    return false
  elseif not ticket.borrowed then
    -- If the organisation's borrowed slots already fill its reservation, the ticket keeps an owner's priority,
    -- but lets other waiting owners go first.
    local is_owed = count(slots, 'org:' .. ticket.org) < within_share
    local fits = count(slots, 'within:' .. ticket.org) + ticket.slots <= within_share
    return fits and (is_owed or not owner_waits(ticket, free))
  end
  local in_use = 0
  for _, server in ipairs(in_service) do
    in_use = in_use + count(slots, 'server:' .. server)
  end
  return (in_use == 0 or in_use + ticket.slots <= borrowing) and not owner_waits(ticket, free)
end

function steps.put_ticket(ticket)
  release_ticket(replica, ticket.id)
  ticket.replica, ticket.at = replica, now
  redis.call('HSET', key('tickets', replica), ticket.id, cjson.encode(ticket))
  count_ticket(ticket, 1)
  announce(ticket.pool, 'ticket', ticket)
end

function steps.take(ticket, limits, hold)
  if opens_in() > 0 then
    return false
  elseif not allows(ticket, unpack(limits)) then
    return { granted = false }
  end
  steps.put_ticket(ticket)
  return { granted = true, held = hold ~= cjson.null and steps.hold(unpack(hold)).placed }
end

function steps.answer_began(id)
  local ticket = pop(key('tickets', replica), id)
  if ticket then
    ticket.answered = true
    redis.call('HSET', key('tickets', replica), id, cjson.encode(ticket))
    announce(ticket.pool, 'answer', id)
  end
end

function steps.end_ticket(id)
  end_ticket(replica, id)
end

local function usage_of(pool, org, half_life)
  local stored = redis.call('HGET', key('usage', pool), org)
  if stored then
    local _, amount, at = unpack(cjson.decode(stored))
    return amount * 0.5 ^ (math.max(0, now - at) / 1000 / half_life)
  end
end

local function set_usage(pool, org, amount)
  redis.call('HSET', key('usage', pool), org, cjson.encode({ org, amount, now }))
  announce(pool, 'usage', { org, amount, now })
end

function steps.charge(pool, org, amount, half_life)
  set_usage(pool, org, (usage_of(pool, org, half_life) or 0) + amount)
end

-- Returns a pool's tickets and usage. The replica's `known_usage` is stored only
-- where Redis has none, or may have lost some.
function steps.read_pool(pool, known_usage, half_life)
  for org, amount in pairs(known_usage) do
    local stored = usage_of(pool, org, half_life)
    if not stored or (opens_in() > 0 and amount > stored) then
      set_usage(pool, org, amount)
    end
  end
  local tickets, usage = {}, {}
  for _, holder in ipairs(redis.call('ZRANGE', leases, 0, -1)) do
    for _, stored in ipairs(redis.call('HVALS', key('tickets', holder))) do
      local ticket = cjson.decode(stored)
      tickets[#tickets + 1] = ticket.pool == pool and ticket or nil
    end
  end
  for place, stored in ipairs(redis.call('HVALS', key('usage', pool))) do
    usage[place] = cjson.decode(stored)
  end
  return { now = now, tickets = tickets, usage = usage }
end

releasers[#releasers + 1] = function(holder)
  for _, id in ipairs(redis.call('HKEYS', key('tickets', holder))) do
    end_ticket(holder, id)
  end
end
